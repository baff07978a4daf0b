PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A file's tests share fixtures, so each file runs in one worker.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
OXLINT_VERSION := 1.101.0
LINTED_JAVASCRIPT := service/pointserve/server/static/demos/models.js tests/models/infer.mjs

.PHONY: serve test test-bounds kernels lint generate

serve: $(VENV)/.service
	$(BIN)/pointserve serve $(ARGS)

test: kernels
	$(PYTEST) $(ARGS)

test-bounds: kernels
	NUMBA_BOUNDSCHECK=1 $(PYTEST) tests/operators -k 'not numpy' $(ARGS)

# The tests need the kernels with and without bounds checks.
kernels: $(VENV)/.dev
	$(BIN)/pointserve compile
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m tests.support.work_counter compile

lint: $(VENV)/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes oxlint@$(OXLINT_VERSION) --deny-warnings $(LINTED_JAVASCRIPT)

generate: $(VENV)/.dev
	$(BIN)/python -m tools.generate

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.service: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.extras: $(VENV)/.dev tests/compat/requirements.txt tests/models/requirements.txt
	$(BIN)/pip install --quiet --editable '.[cuda,ray,torch]' --requirement tests/models/requirements.txt
	$(BIN)/pip install --quiet --no-deps --requirement tests/compat/requirements.txt
	touch $@
