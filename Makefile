# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# uv compiles no bytecode by itself, and where Python may not write any, every import would be slow.
BYTECODE ?= --compile-bytecode
INSTALL = $(BIN)/uv pip install --quiet $(BYTECODE)

# The tests whose outcome depends on JAX's version.
JAX_TESTS := $(addprefix tests/, adapters cpu crash engine losses optim test_metrics.py test_trainer.py \
	cli/test_export.py cluster/test_joining.py runs/test_formats.py train/test_chunking.py train/test_profiling.py \
	train/test_batch_checks.py)

.PHONY: demo test test-jax test-all lint soak bench docs docs-serve docs-images site

demo: $(VENV)/has-demo
	$(BIN)/onward train examples/digits/config.yaml --out runs/digits --fresh
	$(BIN)/onward eval runs/digits

test: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 -m "not slow"

test-jax: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 -m "not slow or real_compiler" -k "not every_phase" $(JAX_TESTS)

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
	$(BIN)/python benchmarks/lora.py $(if $(DATA),--data-dir $(DATA))

docs: $(VENV)/has-docs
	$(BIN)/python -m docs.scripts.generate
	$(MAKE) site

# Builds the website from the pages as they are. A broken link is an error.
site: $(VENV)/has-docs
	rm -rf build/pages && mkdir -p build/pages
	tar -cf - --exclude=docs/scripts README.md CONTRIBUTING.md LICENSE docs examples/README.md \
		examples/*/README.md examples/*/*.png | tar -xf - -C build/pages
	$(BIN)/zensical build --clean --strict

docs-serve: docs
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site

docs-images: $(VENV)/has-docs
	$(BIN)/python -m docs.scripts.make_images

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Onward needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# SkyPilot pins many packages, so it gets an environment of its own.
.venv-skypilot/has-skypilot: | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-skypilot
	$(INSTALL) --python .venv-skypilot/bin/python "skypilot==0.14.1"
	@touch $@

# pip installs PyTorch, since uv ignores pip's settings, which may lead to a build without gigabytes of CUDA.
$(VENV)/torch-by-pip: pyproject.toml | $(BIN)/uv
	$(BIN)/pip install --quiet --no-deps --no-compile "$$(grep -om1 'torch==[0-9.]*' pyproject.toml)"
	@touch $@

$(VENV)/has-interop $(VENV)/has-bench: $(VENV)/torch-by-pip

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable ".[$*]"
	@touch $@
