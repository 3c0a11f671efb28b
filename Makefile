# Each target makes the environment that it needs. PYTHON picks the interpreter: `make test PYTHON=python3.13`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= cuda13

.PHONY: demo test lint cuda-check gpu-check clean

demo: $(VENV)/.base
	$(BIN)/tensorbackend demo

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs no GPU. `make test` includes it.
cuda-check: $(VENV)/.dev
	CI=true $(BIN)/pytest -q -n 2 tests/cuda

# For an older driver: `make gpu-check CUDA=cuda12 VENV=.venv12`.
gpu-check: $(VENV)/.$(CUDA)
	$(BIN)/python -m benchmarks.gpu_check

clean:
	rm -rf $(VENV) build dist reports

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(VENV)/.$(CUDA): $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[$(CUDA),conformance]"
	touch $@
