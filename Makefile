# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint soak bench docs

demo: $(VENV)/has-demo
	$(BIN)/onward train examples/digits/config.yaml --out runs/digits --fresh
	$(BIN)/onward eval runs/digits

test: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: $(VENV)/has-interop .venv-skypilot/has-skypilot
	$(BIN)/pytest -q -n 2

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/has-test
	$(BIN)/python -m tests.crash.soak --kills 200

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data-dir $(DATA))

docs: $(VENV)/has-test
	$(BIN)/python docs/write_settings.py > docs/settings.md

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Onward needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# SkyPilot pins many packages, so it gets an environment of its own.
.venv-skypilot/has-skypilot:
	$(PYTHON) -m venv .venv-skypilot
	.venv-skypilot/bin/pip install --quiet "skypilot==0.14.1"
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
