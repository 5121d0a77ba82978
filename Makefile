PYTHON ?= python3
# pip compiles no bytecode, since few of torch's files are ever imported. Python must then keep what it does compile.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# TorchRec would bring FBGEMM's CUDA build, so its other needs are named here.
TORCHREC_NEEDS := torchmetrics lightning-utilities tqdm pyre-extensions typing-inspect mypy-extensions iopath \
	portalocker tensordict cloudpickle orjson pyvers importlib_metadata zipp
LOWEST := build/lowest

.PHONY: demo test test-lowest lint docs bench s3-server

demo: .venv/package-installed
	$(BIN)/hashweave demo

# Idle threads that spin would starve the other worker. In their own order, the slow files come first.
test: .venv/dev-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(FLAGS)

# Pins every `>=` of pyproject.toml, in an environment of its own. TORCH=2.13.0 takes that torch instead of the lowest.
test-lowest:
	test -x $(LOWEST)/bin/python || $(PYTHON) -m venv $(LOWEST)
	sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '[A-Za-z0-9_.-]+>=[0-9.]+' \
		| sed -e 's/>=/==/' $(if $(TORCH),-e 's/^torch==.*/torch==$(TORCH)/') > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST)/constraints.txt --editable '.[test]'
	OMP_WAIT_POLICY=PASSIVE $(LOWEST)/bin/python -m pytest $(FLAGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: .venv/dev-installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py --device cpu

# MinIO, for the tests of s3:// URLs, which skip without it.
s3-server:
	test -x build/s3/bin/minio || micromamba create --quiet --yes --prefix $(CURDIR)/build/s3 -c conda-forge minio-server

.venv/package-installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/package-installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps torchrec $(TORCHREC_NEEDS)
	touch $@
