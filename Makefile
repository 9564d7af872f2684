PYTHON ?= python3
VENV ?= .venv
WORKDIR ?= runs/first

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install train test lint

install: $(INSTALLED)

train: $(INSTALLED)
	$(BIN)/python main.py --config configs/default.py --workdir $(WORKDIR)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m numerics --optimize
	$(BIN)/python -m pytest -n 2 -m 'not numerics'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
