# `make demo` and `make test` install what they need into .venv.
PYTHON ?= python3
# `make gpu` alone means CUDA.
GPU := $(or $(DEVICE),cuda)
DEVICE ?= cpu
PARALLEL ?= --numprocesses 2 --dist loadfile
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-all test-cuda estimates gpu gpu-wheels coverage lint benchmarks reference

# Two processes, or one on a machine with a single GPU.
DEMO_PROCESSES = $(if $(filter cpu,$(DEVICE)),2,$(shell $(BIN)/python -c \
	'import torch; print(1 if torch.accelerator.device_count() == 1 else 2)'))

demo: .venv/.installed
	$(BIN)/accel train configs/demo.jsonnet --serialization-dir runs/demo --force \
		--overrides "{'distributed.device': '$(DEVICE)', 'distributed.num_processes': $(DEMO_PROCESSES)}"

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL) --device $(DEVICE) $(ARGS)

test-all: .venv/.dev
	$(BIN)/pytest $(PARALLEL) --device $(DEVICE) --slow --pretrained $(ARGS)

# On torch's CUDA build, over a runtime that reports an H100 and computes nothing.
STAND_IN := tests/rigs/cuda-stand-in/run .venv-cuda/bin/python

test-cuda: .venv-cuda/.installed
	$(STAND_IN) -m pytest --pretrained tests/gpu $(ARGS)

estimates: .venv-cuda/.installed
	$(STAND_IN) -m benchmarks.gpu.estimates $(ARGS)

# Runs with the machine's own Python, torch, transformers and accelerate, and installs nothing. What that Python lacks
# can come in ./wheels, which `make gpu-wheels` fills on a machine that has a network.
gpu:
	for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -m zipfile --extract $$wheel build/gpu || exit; done
	PYTHONPATH=$(CURDIR):$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu --device $(GPU) $(ARGS)

GPU_PYTHON_VERSION ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		pydantic rjsonnet rich datasets
	$(PYTHON) -m pip wheel --quiet --wheel-dir wheels --no-deps fairscale==0.4.13 peft trl

coverage: .venv/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(PARALLEL) --device $(DEVICE) --slow $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

benchmarks: .venv/.dev
	$(INSTALL) --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.manifest
	$(BIN)/python -m benchmarks.corpora
	$(BIN)/python -m benchmarks.adapters
	$(BIN)/python -m benchmarks.packing
	$(BIN)/python -m benchmarks.grpo
	$(BIN)/python -m benchmarks.dropout
	$(BIN)/python -m benchmarks.step_loss
	$(BIN)/python -m benchmarks.retrieval
	$(BIN)/python -m benchmarks.mesh
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.auto

reference: .venv/.installed
	$(BIN)/accel list --markdown > docs/config-reference.md
	$(BIN)/python -m tools.api_reference > docs/api.md

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@

# The oldest torch that setup.cfg admits, whose usual build is for CUDA.
.venv-cuda/.installed: setup.cfg
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet "torch==$$(sed -n 's/^ *torch>=//p' setup.cfg).0" --editable '.[qlora]' \
		hypothesis pytest pytest-timeout
	touch $@
