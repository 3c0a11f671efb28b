# Each target makes the environment that it needs. PYTHON picks the interpreter: `make test PYTHON=python3.13`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= cuda13

.PHONY: demo test test-core lint bench cuda-check gpu-check clean

demo: $(VENV)/.base
	$(BIN)/tensorbackend demo

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

# What depends most on the Python version: `make test-core PYTHON=python3.13 VENV=.venv313`.
test-core: $(VENV)/.base
	$(BIN)/python -m pip install -q pytest pytest-xdist
	$(BIN)/pytest -q -n 2 tests/jit tests/program tests/transfer tests/cli

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run nothing else meanwhile. For a part: `.venv/bin/python -m benchmarks --help`.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --chart docs/speed.svg
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.growth

# Needs no GPU. `make test` includes it.
cuda-check: $(VENV)/.dev
	CI=true $(BIN)/pytest -q -n 2 tests/cuda

# For an older driver, or a V100: `make gpu-check CUDA=cuda12 VENV=.venv12`.
gpu-check: $(VENV)/.$(CUDA)
	$(BIN)/python -m benchmarks.gpu_check

clean:
	rm -rf $(VENV) build dist reports

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q src backends
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(VENV)/.bench: $(VENV)/.base
	$(BIN)/python -m pip install -q autograd jax matplotlib torch==2.13.0
	touch $@

$(VENV)/.$(CUDA): $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[$(CUDA),conformance]"
	touch $@
