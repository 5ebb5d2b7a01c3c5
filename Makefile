PYTHON ?= python3
BIN := .venv/bin
PYTEST = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-long test-slow test-engines test-warehouses lint docs

demo: .venv/installed
	$(BIN)/prefect-calibration demo

test: .venv/installed-dev
	$(PYTEST) -m "not long and not slow"

# Simulates many weeks, follows the manual, and repeats tests on PostgreSQL and MariaDB.
test-long: .venv/installed-dev
	$(PYTEST) -m "long and not slow"

# Starts Prefect servers, workers and a browser, and kills processes.
test-slow: .venv/installed-dev
	$(PYTEST) -m slow --ignore tests/dialects

# The conformance suite on every engine that is running; see .ci/engines.
test-engines: .venv/installed-engines
	$(PYTEST) --dist loadgroup -m "slow and not warehouse" tests/dialects

# The conformance suite on the emulators of BigQuery and Snowflake, and the vendors' own drivers.
test-warehouses: BIN := .venv/warehouses/bin
test-warehouses: .venv/warehouses/installed
	$(PYTEST) --dist loadgroup -m warehouse tests/dialects

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/manual. Any warning, such as a broken link, fails the build.
docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 PATH=$(CURDIR)/$(BIN):$$PATH mkdocs build --strict

.venv/warehouses/installed: pyproject.toml | .venv/bin/uv
	.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv/warehouses
	.venv/bin/uv pip install --quiet --python .venv/warehouses/bin/python --editable '.[warehouses]'
	touch $@

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

# Compiled bytecode halves the time that Prefect's temporary server needs to start.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable

.venv/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed

.venv/installed-engines: .venv/installed-dev
	$(INSTALL) '.[dev,engines]'
	touch $@
