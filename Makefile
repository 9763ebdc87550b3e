PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python llama3-naive.py 7
	$(BIN)/python llama3-naive.py 8 || test $$? = 1  # runs out of memory, as it should
	$(BIN)/python llama3-paged.py 49

test: lint .venv/outside/installed
	$(BIN)/python -m pytest

# mypy reads each script in place of the module that stands for it.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --shadow-file paged_llama/naive.py llama3-naive.py \
		--shadow-file paged_llama/paged.py llama3-paged.py --cache-dir /dev/null paged_llama benchmarks

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

.venv/outside/installed: tests/requirements-outside.txt .venv/installed-dev
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(BIN)/pip install \
		--no-build-isolation --no-deps --no-cache-dir --use-pep517 --upgrade --target $(@D) -r $<
	touch $@
