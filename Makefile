PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test cases matrix lint docs bench

demo: $(VENV)/.has-
	$(BIN)/python -m fdiff

# One case of each test, compiled quickly. Then each package's docstrings, compiled as for users.
SELECT = tests docs README.md
test: $(VENV)/.has-test
	$(PYTEST) --dist loadfile --one-case $(SELECT)
	$(PYTEST) fdiff

cases: $(VENV)/.has-test
	$(PYTEST) --dist loadfile

matrix: $(VENV)/.has-test
	$(PYTEST) --dist worksteal --matrix tests/safety/test_composition.py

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
