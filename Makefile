PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
STAMP := $(shell date +%Y-%m-%d-%H%M%S)
OUT ?= runs/$(STAMP)-demo

.PHONY: run test lint examples bench replicate install

run: $(INSTALLED)  ## Train a small model on the sample corpus with probes, and analyse it
	$(BIN)/python train.py experiment=demo out="$(OUT)"
	$(BIN)/python analyze.py checkpoint="$(OUT)/checkpoints/best.ckpt" out="$(OUT)-analysis"
	@echo
	@echo "What it learned when:        $(OUT)/report.html"
	@echo "How its memory is organised: $(OUT)-analysis/report.html"

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile

examples: $(INSTALLED)  ## Run the commands and examples/ against the built wheel, outside the checkout
	PATH="$(CURDIR)/$(BIN):$$PATH" bash .ci/check-wheel

bench: $(INSTALLED)  ## For options: make bench ARGS=--help
	$(BIN)/python -m benchmarks $(ARGS)

replicate: $(INSTALLED)  ## Test the papers' claims. For options: make replicate ARGS=--help
	$(BIN)/python replicate.py $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@
