PYTHON ?= python3
VENV ?= .venv
# onnxruntime-gpu has no wheel for macOS or Arm.
RUNTIME ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),gpu,cpu)
# Further requirements, such as onnxruntime-gpu==1.22.*. Give each set a VENV of its own.
PIN ?=
PYTEST_ARGS ?=

BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench

demo: $(VENV)/.has-base
	$(BIN)/epconfig validate configs
	$(BIN)/epconfig run configs/demo.toml

test: $(VENV)/.has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python benchmarks/creation.py

$(VENV)/.has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(RUNTIME)]" $(foreach pin,$(PIN),"$(pin)")
	touch $@

$(VENV)/.has-test $(VENV)/.has-lint: $(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
