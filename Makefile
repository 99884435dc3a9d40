# `make demo` and `make test` install what they need into .venv.
PYTHON ?= python3
DEVICE ?= cpu
PARALLEL ?= --numprocesses 2 --dist loadfile
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test coverage lint benchmarks reference

demo: .venv/.installed
	$(BIN)/accel train configs/demo.jsonnet --serialization-dir runs/demo --force

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL) --device $(DEVICE) $(ARGS)

coverage: .venv/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(PARALLEL) --device $(DEVICE) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: .venv/.dev
	$(INSTALL) --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.memory

reference: .venv/.installed
	$(BIN)/accel list --markdown > docs/config-reference.md

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
