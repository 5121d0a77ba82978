PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/package-installed
	$(BIN)/hashweave demo

# Idle threads that spin would starve the other worker.
test: .venv/dev-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/package-installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py --device cpu

.venv/package-installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/package-installed
	$(INSTALL) --editable '.[dev]'
	touch $@
