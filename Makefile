# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# uv compiles no bytecode by itself, and where Python may not write any, every import would be slow.
BYTECODE ?= --compile-bytecode
INSTALL = $(BIN)/uv pip install --quiet $(BYTECODE)
TORCH := $(shell grep -om1 'torch==[0-9.]*' pyproject.toml)

# The tests whose outcome depends on JAX's version.
JAX_TESTS := $(addprefix tests/, adapters cpu crash engine losses optim test_metrics.py test_trainer.py \
	cli/test_export.py cluster/test_joining.py runs/test_formats.py train/test_chunking.py train/test_profiling.py \
	train/test_batch_checks.py)

.PHONY: demo test test-jax test-all lint soak bench gpu-check gpu-wheels docs docs-serve docs-images site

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
	$(BIN)/python -m tests.cluster.soak --kills 30

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data-dir $(DATA))
	$(BIN)/python benchmarks/lora.py $(if $(DATA),--data-dir $(DATA))

# JAX and PyTorch pin different versions of CUDA's libraries, so each gets an environment of its own.
# With WHEELS=folder, everything is installed from there. `make gpu-wheels` fills such a folder.
CUDA ?= cuda
FROM_WHEELS = $(if $(WHEELS),--no-index --find-links "$(WHEELS)")

ifneq ($(WHEELS)$(shell nvidia-smi -L 2>/dev/null | grep GPU),)
gpu-check: .venv-gpu/jax/has-onward .venv-gpu/torch/has-torch
	PYTHONPATH=src .venv-gpu/jax/bin/python -m benchmarks.gpu_check --torch-python .venv-gpu/torch/bin/python
else
gpu-check: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.gpu_check
endif

gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir "$(or $(WHEELS),wheels)" ".[$(CUDA)]" hatchling
	$(PYTHON) -m pip wheel --quiet --wheel-dir "$(or $(WHEELS),wheels)" "$(TORCH)" numpy

.venv-gpu/jax/has-onward: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(FROM_WHEELS) ".[$(CUDA)]"
	@touch $@

.venv-gpu/torch/has-torch: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(FROM_WHEELS) "$(TORCH)" numpy
	@touch $@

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
	$(BIN)/pip install --quiet --no-deps "$(TORCH)"
	@touch $@

$(VENV)/has-interop $(VENV)/has-bench: $(VENV)/torch-by-pip

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable ".[$*]"
	@touch $@
