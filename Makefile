PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Tests and the demo keep their data plane on loopback.
export UCX_NET_DEVICES := lo
# Importing torch without cached bytecode takes many seconds, in every process that a test starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install test test-install lint demo

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(BIN)/pytest --ignore tests/vllm --numprocesses 2 --dist worksteal

# A wheel and a git URL, each installed into a clean environment.
test-install:
	PYTHON=$(PYTHON) tests/install/check.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: install
	$(BIN)/kvpeer demo
