# Each target sets up what it needs, in a folder of its own whose name starts with .venv.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
LIBRARIES := .venv-libraries/bin

# The oldest onnxruntime that pyproject.toml allows, with OpenVINO built in where that exists.
OLDEST_RUNTIME := $(if $(filter Linux_x86_64,$(shell uname -s)_$(shell uname -m)),onnxruntime-openvino,onnxruntime)==1.24.1
TORCH ?= torch==2.13.0

.PHONY: demo test lint docs test-install test-oldest test-libraries

demo: .venv/.base
	$(BIN)/dynshape demo

test: .venv/.test
	$(BIN)/pytest -q -n 2 --ignore tests/libraries

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base
	$(BIN)/python -m tests.operator_table > docs/operators.md

# The demo, installed outside the checkout: from the wheel, and then from the git repository.
test-install: .venv/.lint
	set -e; here=$$PWD; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$away" > /dev/null; \
	cd "$$away"; $(PYTHON) -m venv env; \
	env/bin/pip install -q ./*.whl; env/bin/dynshape demo; \
	env/bin/pip uninstall -q -y dynshape; \
	env/bin/pip install -q "git+file://$$here"; env/bin/dynshape demo > /dev/null

test-oldest: .venv-oldest/.ready
	$(OLDEST)/pytest -q -n 2 tests/runtime tests/session tests/test_model.py -k "not piper and not every_length"

# Optimum needs transformers 4 and the exports need transformers 5, which lies in its own folder.
test-libraries: .venv-libraries/.ready
	REQUIRE_LIBRARIES=1 $(LIBRARIES)/pytest -q tests/libraries --ignore tests/libraries/test_architectures.py
	REQUIRE_LIBRARIES=1 PYTHONPATH=.venv-libraries/newest $(LIBRARIES)/pytest -q -n 2 tests/libraries/test_architectures.py

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/pip install -q -e ".[test]"
	$(BIN)/pip install -q -e ".[qnn]" || echo "No QNN for this machine: its tests will skip."
	$(BIN)/pip install -q -e ".[openvino]" || echo "No OpenVINO for this machine: its tests will skip."
	touch $@

.venv/.lint: .venv/.base
	$(BIN)/pip install -q -e ".[lint,plot]"
	touch $@

# The second install is the README's line for vendor wheels.
.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install -q $(OLDEST_RUNTIME) pytest pytest-xdist hypothesis huggingface_hub
	$(OLDEST)/pip install -q --no-deps -e . && $(OLDEST)/pip install -q numpy onnx filelock tqdm
	touch $@

.venv-libraries/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-libraries
	$(LIBRARIES)/pip install -q --no-compile $(TORCH) -e ".[libraries]"
	$(LIBRARIES)/pip install -q --no-compile --target .venv-libraries/newest "transformers>=5,<6"
	touch $@
