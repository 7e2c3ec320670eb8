PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
VLLM_VENV := .venv-vllm
SGLANG_VENV := .venv-sglang
# Each engine's tests run in an environment of its own.
NO_ENGINES := --ignore tests/vllm --ignore tests/sglang
ON_TWO_CORES := --numprocesses 2 --dist worksteal

# Tests and the demo keep their data plane on loopback.
export UCX_NET_DEVICES := lo
# Importing torch without cached bytecode takes many seconds, in every process that a test starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install test test-chaos test-install test-long test-rdma test-sglang test-slow test-vllm lint demo

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(BIN)/pytest $(NO_ENGINES) $(ON_TWO_CORES) -m "not slow and not long"

# Debian's kernel, unpacked, for the guests that have software RDMA.
.kernel:
	mkdir -p $@.part && cd $@.part && apt-get update -qq && \
	apt-get download $$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $$2}') && \
	dpkg --extract linux-image-*.deb . && rm linux-image-*.deb
	mv $@.part $@

# The guests take both cores.
test-rdma: install .kernel
	$(BIN)/pytest tests/rdma

test-slow: install
	$(BIN)/pytest $(NO_ENGINES) --ignore tests/chaos --ignore tests/rdma --numprocesses 2 --dist loadgroup -m "slow and not long"

# The chaos scenarios over CMA and TCP, proof that they can fail, and a network partition (which needs root).
# loadgroup deals the tests out one at a time, so that the two long ones run side by side.
test-chaos: install
	$(BIN)/pytest tests/chaos --numprocesses 2 --dist loadgroup -m "slow and not long"

# A wheel and a git URL, each installed into a clean environment.
test-install:
	PYTHON=$(PYTHON) tests/install/check.sh

# An engine pins its own versions of many packages.
.venv-%/installed: pyproject.toml constraints.txt tests/%/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt torch
	$(@D)/bin/pip install --quiet --no-compile --no-deps -r tests/$*/requirements.txt -e .
	touch $@

test-vllm: $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/pytest tests/vllm -m "not long"

# SGLang compiles its hash function at its first start, which needs g++ and OpenSSL's headers.
test-sglang: $(SGLANG_VENV)/installed
	$(SGLANG_VENV)/bin/pytest tests/sglang

# What does not fit in CI's hour on two cores. Run it before a release.
test-long: install $(VLLM_VENV)/installed
	$(BIN)/pytest $(NO_ENGINES) -m long
	PYTHON=$(PYTHON) tests/install/check.sh --lowest
	$(VLLM_VENV)/bin/pytest tests/vllm -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: install
	$(BIN)/kvpeer demo
