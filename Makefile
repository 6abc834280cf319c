# Each target makes the environment that it needs in .venv. None needs a GPU or root.

PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, so each module is compiled once, when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-clients test-wine lint test-driver

demo: .venv/has-demo
	$(BIN)/onnx2gpu devices 2>/dev/null || $(BIN)/onnx2gpu devices --install-software
	$(BIN)/python -m models.demo

# Most of the time goes to the software driver's compiler, so the quick tests turn off its optimiser.
test: lint test-driver
	GALLIVM_PERF=nopt $(BIN)/pytest -n 2 -m "not slow"

test-all: lint test-driver .venv/has-slow-tests
	$(BIN)/pytest -n 2

# These libraries bring PyTorch, which is several gigabytes.
test-clients: test-driver .venv/has-client-tests
	$(BIN)/pytest tests/provider/test_clients.py tests/test_language_models.py

# The quick tests with Windows' Python. Wine and Xvfb must be installed.
test-wine: .venv/has-dev
	$(BIN)/python -m tests.wine

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The software driver is built for Linux on x86-64. Elsewhere the tests use the GPU alone.
test-driver: .venv/has-dev
	$(BIN)/onnx2gpu devices --install-software --install-validation || $(BIN)/onnx2gpu devices

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
