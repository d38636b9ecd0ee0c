# Each target makes .venv, with the versions in constraints.txt, if it is not there yet.
PYTHON ?= python3
WORKERS ?= auto
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PARALLEL := --numprocesses $(WORKERS) --maxprocesses 4 --dist loadgroup
LOWEST := build/lowest
VISION := build/vision
LITELLM := build/litellm
export OMP_WAIT_POLICY ?= passive
export HF_HUB_DISABLE_TELEMETRY ?= 1
# Nothing is compiled when it is installed, so what is imported must keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

define NO_TORCH
pip could not install the pinned torch. If it found no such version: there is none for Python 3.15
or for Intel Macs. On 3.15, remove .venv and run: make PYTHON=python3.13
The rest of guardrail needs no torch: .venv/bin/pip install .
endef
define ANNOUNCE_CUDA
import importlib.metadata as packages, sys
if sys.platform == "linux" and any(r.startswith(("nvidia", "cuda")) for r in packages.requires("torch")):
    print("This build of torch uses CUDA, of which several gigabytes are downloaded now. For the CPU")
    print("build, stop, remove .venv, and set TORCH_INDEX to the address of PyTorch's CPU index.")
endef
export NO_TORCH ANNOUNCE_CUDA

.PHONY: demo test lint layers docs build/package test-lowest test-vision test-litellm pin

demo: .venv/local.installed
	$(BIN)/python examples/demo.py

# The workers fill the cores, so each keeps to one thread.
test: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

lint: .venv/dev.installed layers docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# import-linter and MkDocs read folders, so they get a copy in which those lie as they do once installed.
build/package:
	rm -rf $@ && mkdir -p $@
	cp -R guardrail $@ && cp -R adapters migrations $@/guardrail

layers: .venv/dev.installed build/package
	cd build/package && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

docs: .venv/dev.installed build/package
	$(BIN)/mkdocs build

# The tests that need neither a model nor Ray, on the lowest versions that pyproject.toml allows.
# The agent frameworks are left out, as they need a newer openai than the guard does.
test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct pyproject.toml \
		--extra anthropic --extra eval --extra langchain --extra postgres --extra server > $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) -r $(LOWEST)/versions.txt --editable '.[test]'
	$(LOWEST)/bin/pytest $(PARALLEL) -m 'not model' \
		--ignore tests/adapters/transformers --ignore tests/server/test_ray.py \
		--ignore tests/server/test_frameworks.py \
		--deselect tests/released/test_surface.py::test_python_names_take_the_same_arguments

# Each vision architecture against `generate`. torchvision brings its own torch, of about 5 GB.
test-vision: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VISION)
	grep -iE '^(transformers|tokenizers|pytest[a-z-]*)==' constraints.txt > $(VISION)/versions.txt
	$(BIN)/uv pip install --quiet --python $(VISION) --constraint $(VISION)/versions.txt \
		--editable '.[vision]' hypothesis pytest pytest-asyncio pytest-xdist
	$(VISION)/bin/python -c 'import torchvision'
	OMP_NUM_THREADS=1 $(VISION)/bin/pytest tests/adapters/transformers/architectures

# A real LiteLLM proxy on loopback. It pins other versions of packages that .venv has too.
test-litellm: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LITELLM)
	$(BIN)/uv pip install --quiet --python $(LITELLM) \
		--editable '.[litellm]' hypothesis pytest pytest-asyncio pytest-xdist
	$(LITELLM)/bin/python -c 'import importlib.metadata as m; print("LiteLLM", m.version("litellm"))'
	$(LITELLM)/bin/pytest tests/adapters/test_litellm.py

# Records the versions that are in .venv now.
pin: .venv/dev.installed
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip | sed 's/+cpu$$//' > constraints.txt

# pip comes last into a new .venv, so one that was left half made is finished.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("guardrail needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv || { \
		echo "$(PYTHON) cannot make .venv. On Debian and Ubuntu, install python3-venv and run make again." >&2; exit 1; }

$(BIN)/uv: | $(BIN)/pip
	$(PIP_INSTALL) uv

# uv is much quicker, but ignores pip's settings, which may name the build of torch for this machine.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@$(PIP_INSTALL) --no-deps --only-binary torch $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch || { \
		echo "$$NO_TORCH" >&2; exit 1; }
	@$(BIN)/python -c "$$ANNOUNCE_CUDA"
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable '.[$*]'
	touch $@
