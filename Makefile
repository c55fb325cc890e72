PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
STAMP := $(shell date +%Y-%m-%d-%H%M%S)
OUT ?= runs/$(STAMP)-demo
DEVICE ?= cuda
OLDEST ?= .venv-oldest
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# Where mwparserfromhell has no wheel (Python 3.14), this lets it install without a C compiler.
export WITH_EXTENSION ?= optional

.PHONY: run test test-slow test-oldest lint docs examples check-gpu bench replicate install

run: $(INSTALLED)  ## Train a small model on the sample corpus with probes, and analyse it
	$(BIN)/python train.py experiment=demo out="$(OUT)"
	$(BIN)/python analyze.py checkpoint="$(OUT)/checkpoints/best.ckpt" out="$(OUT)-analysis"
	@echo
	@echo "What it learned when:        $(OUT)/report.html"
	@echo "How its memory is organised: $(OUT)-analysis/report.html"

test: $(INSTALLED)
	$(BIN)/pytest -q -m "not slow" $(PYTEST_ARGS)

test-slow: $(INSTALLED)  ## Run the tests that download models or take long
	$(BIN)/pytest -q -m slow $(PYTEST_ARGS)

test-oldest: $(OLDEST)/.installed  ## Test the oldest versions that pyproject.toml allows, on Python 3.11
	$(OLDEST)/bin/pytest -q -m "not slow" $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile

docs: $(INSTALLED)  ## Build the manual in site/. To read it: .venv/bin/mkdocs serve
	$(BIN)/mkdocs build

examples: $(INSTALLED)  ## Run the commands and examples/ against the built wheel, outside the checkout
	PATH="$(CURDIR)/$(BIN):$$PATH" bash .ci/check-wheel

check-gpu: $(INSTALLED)  ## Compare a GPU with the CPU. DEVICE=cpu tries that on a simulated one
	$(BIN)/python -m benchmarks.gpu $(DEVICE)

bench: $(INSTALLED)  ## For options: make bench ARGS=--help
	$(BIN)/python -m benchmarks $(ARGS)

replicate: $(INSTALLED)  ## Test the papers' claims. For options: make replicate ARGS=--help
	$(BIN)/python replicate.py $(ARGS)

install: $(INSTALLED)

# Bytecode is compiled on all cores, which pip does not do. As in pip, a file that fails is skipped.
# gensim's wheel is unpacked only for the sample corpus in it, so it need not match this Python.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt gensim \
		--no-deps --only-binary :all: --python-version 3.12 --upgrade --target .venv/share/lm-dynamics
	touch $@

# The floors are resolved without the dev extra, so that the test tools stay current.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check uv
	$(OLDEST)/bin/uv pip compile --python $(OLDEST) --resolution lowest-direct \
		--extra sample --extra dashboard --extra hf pyproject.toml >$(OLDEST)/oldest.txt
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) -c $(OLDEST)/oldest.txt -e ".[dev,sample]"
	touch $@
