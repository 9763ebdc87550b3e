PYTHON ?= python3
UV ?= uv
BIN = .venv/bin
PIP = $(BIN)/python -m pip

.PHONY: demo test quick lint pins platforms lowest wine arm

demo:
	@$(PYTHON) demo.py

test: lint .venv/outside/installed
	$(BIN)/python -m pytest

quick: .venv/installed-dev
	$(BIN)/python -m pytest -m "not slow"

# mypy reads each script in place of the module that stands for it.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --shadow-file paged_llama/naive.py llama3-naive.py \
		--shadow-file paged_llama/paged.py llama3-paged.py --cache-dir /dev/null \
		paged_llama benchmarks llama3-minimal.py demo.py

# One resolution serves users and tests, so both get the same versions. The file is emptied
# first, or it would hold every package where it is.
pins:
	$(UV) --version
	: > constraints.txt
	$(UV) pip compile --quiet requirements-dev.txt --universal --python-version 3.10 \
		--only-binary :all: --no-emit-package paged-llama --no-annotate \
		--custom-compile-command "make pins" --output-file constraints.txt
	$(MAKE) platforms

# Do the pins have wheels for every supported Python and system?
platforms:
	@for system in x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin windows; do \
		for python in 3.10 3.11 3.12 3.13 3.14 3.15; do \
			MACOSX_DEPLOYMENT_TARGET=14.0 $(UV) pip compile --quiet requirements-dev.txt \
				--only-binary :all: --python-platform $$system --python-version $$python \
				> /dev/null || exit 1; \
			echo "$$system, Python $$python: resolves"; \
		done; \
	done

# The oldest Python, with the oldest packages that pyproject.toml allows.
lowest:
	$(UV) venv --clear --python 3.10 .lowest
	$(UV) pip install --python .lowest --resolution lowest-direct --editable ".[serve]"
	.lowest/bin/llama3-naive 1 --max-new-tokens 8
	.lowest/bin/llama3-paged 2 --max-new-tokens 8 --device cpu --attention cpu
	.lowest/bin/paged-llama watch 2 --max-new-tokens 4
	.lowest/bin/paged-llama compare 2 --max-new-tokens 4 --plot .lowest/compare.png

# Windows under Wine, and Arm under qemu. The first run sets each up in the temporary folder.
wine arm: .venv/installed-dev
	$(BIN)/python -m pytest --verbose --durations=5 tests/systems/$@.py

.venv/installed: requirements.txt constraints.txt pyproject.toml
	$(PYTHON) demo.py --install

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(PIP) install -r requirements-dev.txt
	touch $@

.venv/outside/installed: tests/requirements-outside.txt .venv/installed-dev
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(PIP) install \
		--no-build-isolation --no-deps --no-cache-dir --use-pep517 --upgrade --target $(@D) -r $<
	touch $@
