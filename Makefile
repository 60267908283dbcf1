VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
# Two processes, since one Spark job leaves cores idle. BLAS threads would then spend their time waiting for each other.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-unit lint install lock

demo: install
	$(BIN)/viewgraph demo

test: install
	$(PYTEST)

test-unit: install
	$(PYTEST) -m "not integration"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: .venv/installed

lock: install
	$(BIN)/uv pip compile --quiet --universal --python-version $(VERSION) --extra dev --no-header --no-annotate \
		setup.py --output-file requirements.lock

.venv/installed: .python-version setup.py requirements.lock
	@$(PYTHON) -V | grep -qF ' $(VERSION).' || { echo 'viewgraph needs Python $(VERSION): make PYTHON=...' >&2; exit 1; }
	@$(PYTHON) -m viewgraph.spark.java
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --constraints requirements.lock --editable '.[dev]'
	touch $@
