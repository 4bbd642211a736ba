# Every target sets up what it needs in .venv. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Each process starts servers that use every core, so more of them would gain little.
PARALLEL_PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# PoCL needs a linker. Without a C toolchain, tools/ld stands in.
ifeq ($(shell command -v $(CC)),)
LINKER := ziglang==0.17.1
export COMPILER_PATH := $(abspath tools)
export LINKER_PYTHON := $(abspath $(BIN))/python
endif

.PHONY: help run test lint format example test-arrays test-isa test-arm test-install test-platforms test-lowest test-kserve test-oclgrind test-ptx test-pocl5 test-cluster test-console test-monitoring fuzz bench image docs constraints

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile

run: $(VENV)/.serve  ## Serve on port 8000; flags go in ARGS
	$(BIN)/gemm-service serve $(ARGS)

test: $(VENV)/.dev  ## Run the tests; pytest's arguments go in ARGS
	$(PARALLEL_PYTEST) $(ARGS)

lint: $(VENV)/.dev  ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev  ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

example: $(VENV)/.dev  ## Run examples/ and real models against a server (installs PyTorch, downloads 640 MB of models)
	$(INSTALL) -e ".[examples]"
	$(BIN)/python -m pytest -m download -s tests/service/test_examples.py tests/client/models_check.py

test-arrays: $(VENV)/.dev  ## Give the client operands of PyTorch, Polars and Arrow (installs them)
	$(INSTALL) -e ".[arrays]"
	$(BIN)/python -m pytest tests/client/arrays_check.py

test-isa: $(VENV)/.dev  ## Run the CPU engine on other instruction sets, or at least compile it
	$(PARALLEL_PYTEST) -m slow

test-arm: $(VENV)/.dev build/arm/.made  ## Run the CPU engine and the server on an emulated Arm (needs Debian's apt)
	$(PARALLEL_PYTEST) -rP tests/arm/emulation_check.py $(ARGS)

test-install: $(VENV)/.dev  ## Install from a wheel and from git, outside the checkout, and serve
	$(PARALLEL_PYTEST) -m install tests/service/test_install.py tests/client/test_distribution.py

test-platforms: $(VENV)/.dev  ## Check that what `run` and `test` install has wheels for Arm Linux and Apple silicon
	for platform in aarch64-manylinux_2_28 aarch64-apple-darwin; do \
	    $(BIN)/uv pip compile --quiet pyproject.toml client/pyproject.toml --extra bench \
	        --constraints constraints.txt --only-binary :all: \
	        --python $(BIN)/python --python-platform $$platform > /dev/null || exit; \
	done

test-lowest: $(VENV)/.dev  ## Run the service and the client on the oldest dependencies that they declare
	$(BIN)/python -m pytest tests/service/lowest_check.py

# KServe's pins conflict with ours, so its client has a venv of its own.
test-kserve: $(VENV)/.dev  ## Call /v2 with KServe's client
	$(PYTHON) -m venv build/kserve
	build/kserve/bin/python -m pip install --quiet --disable-pip-version-check kserve==0.21.0 pytest
	SERVER_PYTHON=$(abspath $(BIN))/python GEMM_CACHE_DIR=$${GEMM_CACHE_DIR:-$(abspath build/test-cache)} \
	    build/kserve/bin/python -m pytest --noconftest tests/inference/kserve_check.py

test-oclgrind: $(VENV)/.dev  ## Check the OpenCL kernels for stray accesses and races (needs oclgrind)
	$(PARALLEL_PYTEST) tests/opencl/oclgrind_check.py

test-ptx: $(VENV)/.dev  ## Assemble the tensor-core kernels, with no GPU (needs clang-19 and libclc-19)
	$(INSTALL) --no-deps nvidia-cuda-nvcc==13.5.37
	$(PARALLEL_PYTEST) tests/opencl/ptx_check.py tests/opencl/dialect_check.py

test-pocl5: $(VENV)/.dev  ## Run `top_k` on PoCL 5, whose compiler is brittle (needs micromamba)
	test -d build/pocl5 || micromamba create -qy -p $(abspath build/pocl5) -c conda-forge pocl-cpu=5
	OCL_ICD_VENDORS=$(abspath build/pocl5)/etc/OpenCL/vendors $(BIN)/python -m pytest tests/opencl/pocl5_check.py

# The cluster takes attention step by step, so it has no such kernel.
test-cluster: $(VENV)/.dev  ## Run the conformance suite on a scheduler and two workers
	$(BIN)/python -m pytest --engine cluster tests/engines/*conformance.py -k "not attention"

test-console: $(VENV)/.dev  ## Drive the console in browsers (needs chromium, firefox-esr and geckodriver)
	$(BIN)/python -m pytest tests/console/*_check.py

test-monitoring: $(VENV)/.dev  ## Check the metrics, alerts and dashboard (needs promtool)
	$(BIN)/python -m pytest tests/deploy/monitoring_check.py

fuzz: $(VENV)/.dev  ## Fuzz the parsers for ten minutes
	$(INSTALL) atheris==3.0.0
	$(BIN)/python -m tests.support.parsers -max_total_time=600 -timeout=10 -artifact_prefix=build/

bench: $(VENV)/.dev  ## Time the engines, the planner and the wire beside their peers
	$(INSTALL) -e ".[examples,peers]"
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.layers
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.merging
	$(BIN)/python -m benchmarks.dtypes
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.planner
	$(BIN)/python -m benchmarks.wire
	$(BIN)/python -m benchmarks.early
	$(BIN)/python -m benchmarks.gaps
	$(BIN)/python -m benchmarks.cluster

image: $(VENV)/.dev  ## Build the image with buildah, run it and check its answers (as root)
	$(BIN)/python -m deploy.check_image $(ARGS)

docs: $(VENV)/.dev  ## Write docs/rules.md from the code's tables, and those of docs/performance.md
	$(BIN)/python -m benchmarks.figures
	$(BIN)/python -m service.reference.rules > docs/rules.md

constraints:  ## Pin the newest releases of all dependencies
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/python -m pip install --quiet -e ".[arrays,examples,peers]" -e ./client
	build/pins/bin/python -m pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

build/arm/.made: tools/arm-venv pyproject.toml constraints.txt | $(BIN)/python
	tools/arm-venv $(@D) $(BIN)/python -c constraints.txt ".[cluster]" httpx hypothesis pytest
	@touch $@

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[pocl]" $(LINKER)
	@touch $@

$(VENV)/.dev: pyproject.toml client/pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[bench]" -e ./client $(LINKER)
	@touch $@ $(VENV)/.serve
