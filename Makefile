# Each target makes the environment that it needs. PYTHON picks the interpreter: `make test PYTHON=python3.13`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= cuda13

BY_RELEASE := $(addprefix tests/, jit scipy_api control rewriter program transfer cli numpy_api array_api einsum/test_equations.py \
	elementwise/test_values.py elementwise/test_special.py linalg/test_numpy_linalg.py linalg/test_beyond_numpy.py \
	linalg/test_compiled_calls.py)
CUDA_CONFORMANCE := tests/cuda/test_conformance.py
FOR_TESTS := array-api-extra array-api-strict mpmath pytest pytest-xdist threadpoolctl
# In the order of their names: by number of tests, the default, the files with a few long ones would start last.
IN_PARALLEL := -q -n 2 --dist loadfile --no-loadscope-reorder
LOWER_BOUNDS = $(shell sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([^"]*\)".*/\1==\2/p' pyproject.toml)

.PHONY: demo test test-conformance test-stand-in test-oldest test-newest lint bench cuda-check gpu-check clean

demo: $(VENV)/.base
	$(BIN)/tensorbackend demo

# `PYTEST_ADDOPTS=--exhaustive` adds the slow repeats.
test: lint
	$(BIN)/pytest $(IN_PARALLEL) --ignore tests/conformance --ignore tests/cuda

# The conformance suite, on the CPU and on the stand-in for a GPU. It takes minutes to build its kernels.
test-conformance: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 tests/conformance $(CUDA_CONFORMANCE)

# The rest of the GPU backend's tests, on that stand-in.
test-stand-in: $(VENV)/.dev
	$(BIN)/pytest $(IN_PARALLEL) tests/cuda --ignore $(CUDA_CONFORMANCE)

# The next two run what depends on the releases of Python, NumPy and SciPy, at each end of the range that we admit.
test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest $(IN_PARALLEL) $(BY_RELEASE)

test-newest: .venv-newest/.ready
	.venv-newest/bin/pytest $(IN_PARALLEL) $(BY_RELEASE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run nothing else meanwhile. For a part: `.venv/bin/python -m benchmarks --help`.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --chart docs/speed.svg
	$(BIN)/python -m benchmarks.scipy_calls
	$(BIN)/python -m benchmarks.eager
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.growth

# Needs no GPU. `test-conformance` and `test-stand-in` include it, but take only some of the kernels all the way to machine code.
cuda-check: $(VENV)/.dev
	CI=true $(BIN)/pytest -q -n 2 --exhaustive tests/cuda

# For an older driver, or a V100: `make gpu-check CUDA=cuda12 VENV=.venv12`.
gpu-check: $(VENV)/.$(CUDA)
	$(BIN)/python -m benchmarks.gpu_check

clean:
	rm -rf $(VENV) .venv-oldest .venv-newest .venv-python* build dist reports

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q src backends conformance
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(VENV)/.bench: $(VENV)/.base
	$(BIN)/python -m pip install -q autograd jax matplotlib numba torch==2.13.0
	touch $@

$(VENV)/.$(CUDA): $(VENV)/.base
	$(BIN)/python -m pip install -q -e ".[$(CUDA),conformance]"
	touch $@

.venv-oldest/.ready: pyproject.toml Makefile
	python=$$(tools/find_python.sh 3.11) && "$$python" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q -e . $(LOWER_BOUNDS) $(FOR_TESTS)
	touch $@

.venv-newest/.ready: pyproject.toml Makefile
	python=$$(tools/find_python.sh 3.14) && "$$python" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q -e . $(FOR_TESTS)
	touch $@
