# `make setup` builds .venv from the pinned versions. `make test` and `make lint` do that first where it is needed.
PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: setup test lint

setup: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

test: setup
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy sb3_nesm
