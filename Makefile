PYTHON ?= python3
# pip compiles no bytecode, since few of torch's files are ever imported. Python must then keep what it does compile.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# TorchRec would bring FBGEMM's CUDA build, so its other needs are named here.
TORCHREC_NEEDS := torchmetrics lightning-utilities tqdm pyre-extensions typing-inspect mypy-extensions iopath \
	portalocker tensordict cloudpickle orjson pyvers importlib_metadata zipp

.PHONY: demo test lint bench

demo: .venv/package-installed
	$(BIN)/hashweave demo

# Idle threads that spin would starve the other worker. In their own order, the slow files come first.
test: .venv/dev-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(FLAGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev-installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py --device cpu

.venv/package-installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/package-installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps torchrec $(TORCHREC_NEEDS)
	touch $@
