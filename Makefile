PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test matrix lint docs bench

demo: $(VENV)/.has-
	$(BIN)/python -m fdiff

# One case of each test, without the long ones.
SELECT = -m "not sweep"
test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --one-case $(SELECT)

matrix: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --dist loadfile --ignore tests/safety/test_composition.py
	$(BIN)/python -m pytest -q -n auto --dist worksteal --matrix tests/safety/test_composition.py

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/python -m experiments

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e '.[$*]'
	touch $@
