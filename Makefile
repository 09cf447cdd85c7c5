# `make run` and `make test` install what they need into .venv, at the versions in the lock file.
# They require Python 3.14 or newer.

# The interpreter for .venv. Default: the first supported one of python3, python3.14 and python3.15.
PYTHON ?=
ARGS ?= generate --prompt "Why is the sky blue? Answer in a short paragraph." --max-tokens 256 \
	--no-stdin
# The comma-separated extras that the tests run with.
EXTRAS ?= test,mpi
# Arguments for pytest, such as test paths. Default: the whole suite.
TESTS ?=

BIN := .venv/bin
LOCK_FILE := requirements.lock
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint $(LOCK_FILE)

.PHONY: run test lint gpu-check docs lock venv clean FORCE

run: .venv/installed-llmrun
	$(BIN)/llmrun $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses auto $(TESTS)

lint: .venv/installed-$(EXTRAS)
	$(BIN)/python scripts/check_lock.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/cli_reference.py --check

# Requires an NVIDIA GPU. TRANSFORMERS may name a Python with torch and transformers, as a baseline.
gpu-check:
	@$(MAKE) --silent .venv/installed-cuda,cuda-tools EXTRAS=cuda,cuda-tools
	$(BIN)/python scripts/gpu/check.py $(if $(TRANSFORMERS),--transformers $(TRANSFORMERS))

docs: .venv/installed-llmrun
	$(BIN)/python scripts/cli_reference.py

# Pins the latest releases that pyproject.toml allows, for every platform and Python version.
lock: venv
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --quiet --upgrade --universal --python-version 3.14 \
		--all-extras --group build --annotation-style line \
		--custom-compile-command "make lock" --output-file $(LOCK_FILE)

venv: .venv/pyvenv.cfg

clean:
	rm -rf .venv .*_cache

# Always runs, but modifies the target only if .venv is missing or has another interpreter.
.venv/pyvenv.cfg: FORCE
	@sh scripts/create_venv.sh $(PYTHON)

.venv/installed-build: pyproject.toml $(LOCK_FILE) .venv/pyvenv.cfg
	$(PIP_INSTALL) --group build
	@touch $@

.venv/installed-llmrun: .venv/installed-build
	$(PIP_INSTALL) --no-build-isolation --editable .
	@touch $@

.venv/installed-$(EXTRAS): .venv/installed-build
	$(PIP_INSTALL) --no-build-isolation --editable '.[$(EXTRAS)]'
	@touch $@ .venv/installed-llmrun
