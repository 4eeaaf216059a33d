PYTHON ?= python3
VENV ?= .venv
# onnxruntime-gpu has no wheel for macOS or Arm.
RUNTIME ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),gpu,cpu)
# Further requirements, such as onnxruntime-gpu==1.22.*. Give each set a VENV of its own.
PIN ?=
PYTEST_ARGS ?=
MINORS ?= $(shell seq 19 32)
RELEASE_TESTS ?= tests/runtime/test_releases.py tests/runtime/test_options.py tests/runtime/test_cached_graphs.py \
  tests/runtime/test_doctor.py::test_doctor_finds_libraries_from_pip

BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-releases lint docs bench

demo: $(VENV)/.has-base
	$(BIN)/epconfig validate configs
	$(BIN)/epconfig run configs/demo.toml

test: $(VENV)/.has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# The facts about releases, against each wheel in turn. Only one is on disk at a time.
test-releases: $(VENV)/.has-test
	set -e; for minor in $(MINORS); do \
	  rm -rf $(VENV)/release; \
	  $(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/release "onnxruntime-gpu==1.$$minor.*"; \
	  PYTHONPATH=$(abspath $(VENV))/release $(BIN)/python -m pytest $(PYTEST_ARGS) $(RELEASE_TESTS); \
	done

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-base
	$(BIN)/python docs/generate.py

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed
	$(BIN)/python benchmarks/creation.py
	$(BIN)/python benchmarks/validation.py
	$(BIN)/python benchmarks/execution.py

$(VENV)/.has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(RUNTIME)]" $(foreach pin,$(PIN),"$(pin)")
	touch $@

$(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-bench: $(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
