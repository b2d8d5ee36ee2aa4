PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-slow test-gpu lint

quickstart: .venv/.trainer
	$(BIN)/python -m trainer --gin_file=gin/quickstart.gin

test: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow and not gpu"

test-slow: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow

# TensorFlow's GPU runtime on mock cards. It needs gcc, and no GPU.
test-gpu: .venv/.test
	$(BIN)/python -m pytest -n 2 tests/gpu

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.trainer: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# cloud-tpu-client pins an API client too old to sit beside google-cloud-storage 3.
# PyTorch's CUDA build pins a Triton whose interpreter fails with numpy 2.4.
.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	$(BIN)/python -m pip install --quiet --no-deps cloud-tpu-client==0.10 "triton>=3.9; sys_platform == 'linux'"
	touch $@ .venv/.trainer
