# Each target does its own set-up in $(VENV), and needs only Python 3.11 or later.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
# Many tests wait, so four at a time keep two cores busy. Each has at most about 25 connections.
PYTEST_ARGS ?= -n 4
BIN := $(VENV)/bin

# For the rules whose target is a marker file in a venv. Dependency groups need pip 25.1.
INSTALL = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check
MAKE_VENV = (test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)) && $(INSTALL) "pip>=25.1"

.PHONY: demo test test-lowest lint bench chaos
.NOTPARALLEL:

demo: $(VENV)/.has-flights
	@rm -f demo.db demo.db-shm demo.db-wal
	@FANFOLD_DATABASE_URL=sqlite:///demo.db FANFOLD_BROKER_URL= $(BIN)/python -m examples.flights

test: $(VENV)/.has-dev $(VENV)/.has-flights
	$(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# Quick tests that between them use every library, on the lowest versions that pyproject.toml allows.
QUICK_TESTS = tests/application/test_sqlalchemy.py tests/application/test_tools.py \
	tests/pipeline/test_definitions.py tests/reconcile/test_source.py tests/schedules/test_cron.py \
	tests/status/test_commands.py tests/status/test_scale.py tests/web/test_api.py \
	tests/web/test_auth.py tests/with_django/test_dashboard.py tests/with_django/test_transactions.py \
	tests/reconcile/test_files.py::test_workbooks_archives_and_parquet_read_the_same \
	tests/transport/test_rabbit.py::test_a_notification_reaches_each_process_once
QUICK_TOOLS = aiomysql aiosqlite asyncpg docker greenlet hypothesis openpyxl opentelemetry-sdk \
	playwright pytest pytest-timeout pytest-xdist
LOWEST := $(VENV)-lowest

test-lowest: $(VENV)/.has-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --all-extras \
		--output-file $(LOWEST)/lowest.txt pyproject.toml
	$(BIN)/uv pip install --quiet --python $(LOWEST) -r $(LOWEST)/lowest.txt -e . $(QUICK_TOOLS)
	$(LOWEST)/bin/python -m pytest -q -n 2 --dist loadfile -k "not mypy" $(QUICK_TESTS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)-bench/.has-peers
	$(VENV)-bench/bin/python -m benchmarks.race $(ARGS)

chaos: $(VENV)/.has-dev
	$(BIN)/python -m tests.chaos $(ARGS)

$(VENV)/.has-fanfold: pyproject.toml constraints.txt
	$(MAKE_VENV)
	$(INSTALL) -c constraints.txt -e ".[postgres,mysql]"
	@touch $@

$(VENV)/.has-dev: $(VENV)/.has-fanfold
	$(INSTALL) -c constraints.txt --group dev
	@touch $@

# Only the package's CSV file is read, so it goes without the pandas that it asks for.
$(VENV)/.has-flights: $(VENV)/.has-fanfold
	$(INSTALL) --no-deps --group demo
	@touch $@

# The peers pin other versions of what Fanfold uses, so they get a venv of their own.
$(VENV)-bench/.has-peers: pyproject.toml
	$(MAKE_VENV)
	$(INSTALL) -e ".[postgres,mysql]" --group bench
	@touch $@
