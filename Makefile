# Each target sets up what it needs in $(VENV). Pass further arguments as ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test lint bench docs

demo: $(VENV)/.installed
	$(BIN)/python -m jitkern $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.installed-docs $(VENV)/.installed-examples
	$(BIN)/mkdocs build --strict $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg build_backend.py | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: setup.cfg build_backend.py | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@
