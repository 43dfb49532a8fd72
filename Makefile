PYTHON ?= python3
BIN := .venv/bin
# The newest Python for which both gensim and tomotopy have wheels: a version, or the path of an interpreter.
PEERS_BASE_PYTHON ?= 3.13
INSTALL := $(BIN)/uv pip install --quiet
EMULATORS := .venv/emulators/bigquery/.installed .venv/emulators/snowflake/.installed

# uv compiles no bytecode, so Python must be able to cache that of the modules which are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-quick test-kit lint benchmarks peers emulators

demo: .venv/.base
	$(BIN)/omop-topics demo --out demo

# Idle BLAS and OpenMP threads would otherwise spin on the cores that the other test worker needs.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test: .venv/.test emulators
	$(PYTEST)

test-all: .venv/.test emulators
	$(PYTEST) -m "not offline_kit"

test-quick: .venv/.test
	$(PYTEST) -m "not slow and not exhaustive"

test-kit: .venv/.test
	$(BIN)/pytest -m offline_kit

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.benchmarks peers
	$(BIN)/python -m benchmarks

peers: .venv/peers/.installed

.venv/peers/.installed: benchmarks/peer_requirements.txt | .venv/.benchmarks
	$(BIN)/uv venv --quiet --clear --python $(PEERS_BASE_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirements $<
	touch $@

emulators: $(EMULATORS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.base: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv --editable .
	touch $@

# Each extra is installed when a target first needs it. PySpark has no wheel, and its jars need no second compression.
.venv/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv --editable ".[$*]" --config-settings-package pyspark:--build-option=--compression=stored
	touch $@

# Each emulator has its own environment, because their versions of sqlglot conflict with this package's.
.venv/emulators/%/.installed: tests/emulators/%.txt tests/emulators/excludes.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --requirements $< --excludes tests/emulators/excludes.txt
	touch $@
