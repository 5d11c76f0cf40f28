PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-long test-slow gpu lint docs site bench-env

demo: .venv/core
	$(BIN)/python train.py prune=asp quant=qat

test: .venv/dev
	$(PYTEST)

test-long: .venv/dev
	$(PYTEST) -m 'long and not slow'

test-slow: .venv/dev
	$(PYTEST) -m slow

gpu: .venv/dev .venv/bench
	$(BIN)/python benchmarks/gpu.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/write_docs.py --check

docs: .venv/dev
	$(BIN)/python scripts/write_docs.py

site: .venv/dev
	$(BIN)/python scripts/gather_site.py
	$(BIN)/zensical build --clean --strict

bench-env: .venv/bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(@F)]'
	touch $@ .venv/core
