# Every target sets up what it needs, and redoes only what has changed.
# docs/internals/building.md lists them.

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
SERVE_ARGS ?=
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# This machine's usable GPUs, such as "86;90".
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
          | awk '$$1 + 0 >= 7.5 { print $$1 * 10 }' | sort -u | paste -sd ';' -)
# With a GPU, PyPI's newest torch, which is a CUDA build. Without, the release that CI tests.
TORCH ?= $(if $(GPUS),torch,torch==2.13.0)
OLDEST_TRANSFORMERS := transformers==5.17.0 'huggingface-hub<2'

# Compilers get an environment of their own: it lasts, so that builds are incremental, and nvcc's
# wheels stay clear of the CUDA wheels that torch pins.
TOOLS := build/tools
export PATH := $(abspath $(VENV))/bin:$(abspath $(TOOLS))/bin:$(PATH)
# Most modules of the dependencies are never imported, so each is byte-compiled only on first use.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(VENV)/bin/python -m pip --quiet
TOOLS_PIP := $(TOOLS)/bin/python -m pip --quiet
PYTEST := $(VENV)/bin/python -m pytest --quiet --numprocesses auto
# With arguments, one of `make test`'s two runs may well select nothing.
OR_NOTHING_SELECTED := $(if $(PYTEST_ARGS),|| test $$? -eq 5)
# The tests' modules are built in the wheel's folder, from its objects and its PTX.
BUILD := build/wheel
export FASTINF_KEEP_PTX := ON
SIMULATE := tests/simulated/run
COVERAGE := build/coverage
# Succeeds where the simulated GPU can be built, and otherwise says why not.
CAN_SIMULATE := $(VENV)/bin/python tests/simulated/requirements.py > /dev/null

.NOTPARALLEL:
.PHONY: demo serve gpu-demo test test-oldest coverage calibrate disassembly lint install wheel clean
.PHONY: harness simulated

# The demos compile for this machine alone.
demo serve: export FASTINF_CUDA ?= $(if $(GPUS),ON,OFF)
demo serve: export CUDAARCHS ?= $(GPUS)
gpu-demo: export CUDAARCHS ?= $(or $(GPUS),90-virtual)
demo: install
	$(VENV)/bin/fastinf generate $(DEMO_MODEL) "Why is the sky blue?" --max-new-tokens 128

serve: install
	$(PIP) install --no-compile "$$(echo dist/*.whl)[serve]"
	$(VENV)/bin/fastinf serve $(DEMO_MODEL) $(SERVE_ARGS)

gpu-demo: install $(if $(GPUS),,simulated)
	$(if $(GPUS),,$(SIMULATE)) $(VENV)/bin/python ci/gpu_demo.py

# The second run adds the `cuda` cases, on the simulated GPU.
test: install $(VENV)/.dev simulated
	$(PYTEST) $(PYTEST_ARGS) $(OR_NOTHING_SELECTED)
	rm -rf $(COVERAGE)
	if $(CAN_SIMULATE); then SIMULATED_COVERAGE=$(abspath $(COVERAGE)) \
	  $(SIMULATE) $(PYTEST) --gpu-cases $(PYTEST_ARGS) $(OR_NOTHING_SELECTED); fi

# Of the last `make test`.
coverage:
	$(VENV)/bin/python ci/ptx-coverage --least 90

# The newer huggingface-hub underneath names a pytest plugin that the older one lacks.
test-oldest: install $(VENV)/.dev build/oldest/.installed
	PYTHONPATH=$(abspath build/oldest) $(PYTEST) --disable-plugin-autoload -p xdist \
	  tests/models -m "not hub"

# With lm-eval installed, `make test` also scores a task through the server.
harness: build/harness/.installed

# Holds the PTX interpreter to Triton's and CUTLASS's kernels, with the nvcc that built the wheel.
calibrate: simulated build/calibration/.installed
	CUDACXX=$$(sed -n 's/^CMAKE_CUDA_COMPILER:.*=//p' $(BUILD)/CMakeCache.txt) \
	  PYTHONPATH=$(abspath build/calibration) $(PYTEST) tests/ptx/calibration/calibrate.py

disassembly: install $(VENV)/.dev
	ci/check-disassembly

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	find csrc tests -regex '.*\.\(h\|cpp\|cuh?\)' | xargs $(VENV)/bin/clang-format --dry-run --Werror
	$(VENV)/bin/mypy
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache --no-logo

# Tests and the demo use the installed wheel, as users do.
install: wheel $(VENV)/.torch
	$(PIP) install --force-reinstall --no-deps dist/*.whl
	$(PIP) install dist/*.whl

wheel: $(TOOLS)/.installed
	$(TOOLS)/bin/python -c 'from scikit_build_core import build; \
	  print(*build.get_requires_for_build_wheel(), sep="\n")' > $(TOOLS)/nvcc.txt
	test -z "$$(cat $(TOOLS)/nvcc.txt)" || $(TOOLS_PIP) install -r $(TOOLS)/nvcc.txt
	rm -rf dist
	$(TOOLS)/bin/python -c 'from scikit_build_core import build; \
	  build.build_wheel("dist", {"build-dir": "$(BUILD)"})'

# It is built against the installed torch, so CMake looks at that afresh.
simulated: wheel $(VENV)/.dev
	if $(CAN_SIMULATE); then \
	  $(TOOLS)/bin/cmake $(BUILD) -DSIMULATED_PYTHON=$(abspath $(VENV))/bin/python && \
	  $(TOOLS)/bin/cmake --build $(BUILD) --target _simulated; \
	else rm -f tests/ptx/*.so tests/simulated/*.so; fi

clean:
	rm -rf build dist tests/ptx/*.so tests/ptx/*.ptx tests/simulated/*.so

$(VENV)/bin/python $(TOOLS)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.torch: | $(VENV)/bin/python
	$(PIP) install --no-compile 'pip>=25.1' '$(TORCH)'
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(PIP) install --no-compile --group test --group lint
	touch $@

# It stays out of the environment, where transformers and others would find and import `datasets`.
build/harness/.installed: pyproject.toml | $(VENV)/.torch
	rm -rf $(@D)
	$(PIP) install --no-compile --target $(@D) --group harness
	$(PIP) install --no-compile --target $(@D) --no-deps lm-eval==0.4.13
	touch $@

# torch would use a Triton that it found in the environment.
build/calibration/.installed: pyproject.toml | $(VENV)/.torch
	rm -rf $(@D)
	$(PIP) install --no-compile --target $(@D) --group calibration
	touch $@

$(TOOLS)/.installed: pyproject.toml | $(TOOLS)/bin/python
	$(TOOLS_PIP) install 'pip>=25.1'
	$(TOOLS_PIP) install --group build
	touch $@

build/oldest/.installed: Makefile | $(VENV)/.torch
	$(PIP) install --no-compile --upgrade --no-warn-conflicts --target $(@D) $(OLDEST_TRANSFORMERS)
	touch $@
