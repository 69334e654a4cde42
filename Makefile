PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# gymnax holds JAX and Gymnasium below their latest releases, so its tests have their own packages.
EXTRAS_VENV ?= .venv-extras

# Packages are installed uncompiled, and every test's process would otherwise compile them again.
unexport PYTHONDONTWRITEBYTECODE

PIP_INSTALL := install --quiet --disable-pip-version-check
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo docs test test-extras lint format

demo: $(VENV)/.installed
	$(BIN)/outrider solve MountainCar-v0

test: lint
	$(BIN)/$(PYTEST)

test-extras: $(VENV)/.installed-dev $(EXTRAS_VENV)/.installed
	$(BIN)/$(PYTEST) -m "slow and not extras"
	$(EXTRAS_VENV)/bin/$(PYTEST) -m extras

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/python scripts/generate_reference.py
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(PIP_INSTALL) --no-compile --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(PIP_INSTALL) --editable ".[docs]"
	touch $@ $(VENV)/.installed

$(EXTRAS_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(EXTRAS_VENV)
	$(EXTRAS_VENV)/bin/pip $(PIP_INSTALL) --no-compile --editable ".[dev,gymnax,navix,sb3]"
	$(EXTRAS_VENV)/bin/pip $(PIP_INSTALL) --no-deps craftax # its pygame has no wheel
	touch $@
