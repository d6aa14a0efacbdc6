PYTHON ?= $(or $(shell sh tools/find_python.sh),$(error no usable Python))
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

SOURCES := pyproject.toml setup.py CMakeLists.txt build_ops.py \
	$(shell find generators halide_torch -name '*.py' -o -name '*.cpp' -o -name '*.h' -o -name '*.cuh' -o -name '*.in')
CXX_FILES := $(shell find halide_torch tests tools examples -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

.PHONY: demo quick test test-build lint test-originals benchmark wheels matrix sanitize test-windows

demo: $(VENV)/installed
	$(BIN)/python examples/train.py

quick: $(VENV)/installed-for-tests
	$(BIN)/python -m pytest -n 2 -m "not cuda and not compiler"
	$(BIN)/python -m pytest -n 2 tests/compiler/test_random_programs.py -k on_the_cpu

test: $(VENV)/installed-for-tests
	$(BIN)/python -m pytest -n 2 -m "not cuda"
	$(BIN)/python -m tests.simulator -m pytest -n 2 --dist worksteal -m cuda

# pytest enters a folder called build only when it is named.
test-build: $(VENV)/installed-for-tests
	$(BIN)/python -m pytest -n 2 -m "not cuda" tests/compiler/build
	$(BIN)/python -m tests.simulator -m pytest -n 2 -m cuda tests/compiler/build

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

test-originals: $(VENV)/installed-with-originals
	$(BIN)/python -m pytest -n 2 tests/ops/test_originals.py

benchmark: $(VENV)/installed-with-originals
	$(BIN)/python -m benchmarks

wheels: $(VENV)/installed-for-tests
	$(BIN)/python -m tools.wheels

matrix: $(VENV)/installed-for-tests
	$(BIN)/python -m tools.matrix

sanitize: $(VENV)/installed-for-tests
	$(BIN)/python -m tools.sanitize

test-windows: $(VENV)/installed-for-tests
	$(BIN)/python -m tools.windows

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[compiler]"
	touch $@

$(VENV)/installed-for-tests: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[test]"
	touch $@ $(VENV)/installed

$(VENV)/installed-with-originals: $(VENV)/installed-for-tests
	$(BIN)/python -m pip install -e ".[originals]"
	touch $@
