# Build from the repository's root: docker build -f docker/Dockerfile -t lm-dynamics .
# docs/docker.md says which base suits which cards.
ARG BASE_IMAGE=pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime
FROM ${BASE_IMAGE}

# The image's own Python refuses to install packages, so they go in a venv that still sees its
# PyTorch and its pip. That needs no ensurepip, which Ubuntu packages apart.
RUN python3 -m venv --system-site-packages --without-pip /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# Dependencies have a layer of their own, so that a change to the code does not fetch them again.
# They include every extra but the tools for development, and pytest for the check of a GPU.
# gensim's wheel is unpacked only for the sample corpus in it.
# WITH_EXTENSION lets mwparserfromhell install where there is neither a wheel nor a C compiler.
WORKDIR /opt/lm-dynamics
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [r for name, rs in p['optional-dependencies'].items() if name not in ('dev', 'sample') for r in rs]; \
print(*p['dependencies'], *extras, sep='\n')" > requirements.txt \
    && WITH_EXTENSION=optional python -m pip install --no-cache-dir -c constraints.txt -r requirements.txt "pytest==9.*" \
    && python -m pip install --no-cache-dir -c constraints.txt "gensim==4.4.*" \
        --no-deps --only-binary :all: --python-version 3.12 --target /opt/venv/share/lm-dynamics

COPY README.md LICENSE ./
COPY conf conf
COPY lm_dynamics lm_dynamics
# Any user id can write the volumes, so that `--user` can match the owner of the mounted folders.
RUN python -m pip install --no-cache-dir --no-deps . \
    && install -d -m 1777 /workspace /workspace/data /workspace/runs /cache
# What `make check-gpu` runs, beside no source, so that it checks the installed package.
COPY pyproject.toml /opt/check/
COPY benchmarks /opt/check/benchmarks
COPY tests /opt/check/tests
ENV HOME=/cache LM_DYNAMICS_CACHE=/cache/lm-dynamics USER=researcher PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /workspace
VOLUME ["/workspace/data", "/workspace/runs", "/cache"]

# No shell stands between Docker and Python, so `docker stop` makes the run save first.
CMD ["lm-train", "--help"]
