# Build from the repository's root: docker build -f docker/Dockerfile -t lm-dynamics .
FROM pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime

# The image's own Python refuses to install packages, so they go in a venv that still sees its
# PyTorch and its pip. That needs no ensurepip, which Ubuntu packages apart.
RUN python3 -m venv --system-site-packages --without-pip /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# Dependencies have a layer of their own, so that a change to the code does not fetch them again.
WORKDIR /opt/lm-dynamics
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['sample'], sep='\n')" > requirements.txt \
    && python -m pip install --no-cache-dir -c constraints.txt -r requirements.txt

COPY README.md LICENSE ./
COPY conf conf
COPY lm_dynamics lm_dynamics
# Any user id can write the volumes, so that `--user` can match the owner of the mounted folders.
RUN python -m pip install --no-cache-dir --no-deps . \
    && install -d -m 1777 /workspace /workspace/data /workspace/runs /cache
ENV HOME=/cache LM_DYNAMICS_CACHE=/cache/lm-dynamics USER=researcher PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /workspace
VOLUME ["/workspace/data", "/workspace/runs", "/cache"]

# No shell stands between Docker and Python, so `docker stop` makes the run save first.
CMD ["lm-train", "--help"]
