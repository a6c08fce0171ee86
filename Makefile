# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/dynshape demo

test: .venv/.test
	$(BIN)/pytest -q -n 2

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/pip install -q -e ".[test]"
	$(BIN)/pip install -q -e ".[qnn,openvino]" || echo "No QNN or OpenVINO here: their tests will skip."
	touch $@

.venv/.lint: .venv/.base
	$(BIN)/pip install -q -e ".[lint,plot]"
	touch $@
