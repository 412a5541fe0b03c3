PYTHON ?= python3
BIN := .venv/bin

# Many containers set this, and every process that a test starts would then compile seqcheck again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test long beside-torch lint matrix rehearsal gpu gpu-wheels regressions grid bench bench-release downstream hunt mutants models templates trl-changes

setup: .venv/.installed

# torch goes in first and alone, so that no other package chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --constraint constraints.txt --editable ".[hf,deepspeed,dev]"
	touch $@

# The threads of one worker's torch would spin on the core that the other needs.
PYTEST_ON_TWO := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test: setup
	$(PYTEST_ON_TWO)

long: setup
	$(PYTEST_ON_TWO) -m long

# Installs seqcheck beside the torch that $(PYTHON) has, which must stay, and tests the guard on it.
beside-torch:
	$(PYTHON) -m venv --clear --system-site-packages build/beside-torch
	build/beside-torch/bin/pip install --quiet --no-compile . pytest
	test ! -e build/beside-torch/lib/python*/site-packages/torch
	build/beside-torch/bin/python -m pytest tests/guarding/test_hooks.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: setup
	$(BIN)/seqcheck matrix

rehearsal: setup
	PATH="$(abspath $(BIN)):$$PATH" seqcheck matrix matrix/gpu.toml --device rehearsal \
		--out seqcheck-results/rehearsal $(ARGS)

# What `make gpu` needs beside Python, torch, NumPy, pandas and pyarrow. Nor does it use uv, griffe
# or hf-xet.
WHEELS := .gpu-wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_ARCH ?= x86_64
GPU_PLATFORMS := manylinux2014 $(addprefix manylinux_2_,17 24 27 28)

gpu-wheels: setup
	rm -rf $(WHEELS) && mkdir $(WHEELS)
	printf '%s\n' torch numpy pandas pyarrow uv griffe hf-xet > $(WHEELS)/left-out.txt
	DS_BUILD_OPS=0 $(BIN)/uv pip compile --quiet pyproject.toml --extra hf --extra deepspeed \
		--constraints constraints.txt --excludes $(WHEELS)/left-out.txt \
		--python-version $(GPU_PYTHON_VERSION) --python-platform $(GPU_ARCH)-manylinux_2_28 \
		--output-file $(WHEELS)/requirements.txt
	DS_BUILD_OPS=0 $(BIN)/pip wheel --quiet --no-deps --constraint constraints.txt \
		--wheel-dir $(WHEELS) deepspeed
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --find-links $(WHEELS) \
		--python-version $(GPU_PYTHON_VERSION) $(GPU_PLATFORMS:%=--platform %_$(GPU_ARCH)) \
		--dest $(WHEELS) --requirement $(WHEELS)/requirements.txt pip
	du -sh $(WHEELS)

# Under any other name than site-packages, dill pickles modules by value and `datasets` crashes.
UNPACKED := build/gpu/site-packages

$(UNPACKED)/.installed: $(WHEELS)/requirements.txt
	rm -rf $(UNPACKED)
	$(PYTHON) $(wildcard $(WHEELS)/pip-*.whl)/pip install --quiet --no-index --no-deps --no-compile \
		--find-links $(WHEELS) --requirement $< --target $(UNPACKED)
	touch $@

# A GPU machine may have no network. Without .venv this uses $(PYTHON), and the wheels if it has them.
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_PACKAGES := $(if $(wildcard $(BIN)/python),,$(if $(wildcard $(WHEELS)),$(abspath $(UNPACKED))))

# On a GPU, transformers would otherwise download kernels for each model that it loads.
ON_GPU = USE_HUB_KERNELS=0 PATH="$$($(GPU_PYTHON) -c 'import os, sys; print(os.path.dirname(sys.executable))'):$$PATH" \
	PYTHONPATH="$(CURDIR)$(GPU_PACKAGES:%=:%)$${PYTHONPATH:+:$$PYTHONPATH}"

gpu: $(if $(GPU_PACKAGES),$(UNPACKED)/.installed)
	$(ON_GPU) timeout 1500 $(GPU_PYTHON) -m seqcheck matrix matrix/one-gpu.toml --device cuda \
		--out seqcheck-results/gpu $(ARGS)
	$(if $(findstring rehearsal,$(ARGS)),,$(ON_GPU) timeout 140 $(GPU_PYTHON) matrix/gpu/compare_kernels.py)

regressions: setup
	$(BIN)/seqcheck matrix matrix/regressions.toml --out seqcheck-results/regressions $(ARGS)

grid: setup
	$(BIN)/seqcheck matrix matrix/megatron-grid.toml --out seqcheck-results/megatron-grid

bench: setup
	$(BIN)/pytest benchmarks --benchmark-only --benchmark-columns=min,median,rounds \
		--ignore benchmarks/test_release.py

bench-release: setup
	$(BIN)/pytest benchmarks/test_release.py --benchmark-only --benchmark-columns=min $(ARGS)

# These shadow some of .venv's packages, whose pytest plugins then cannot load.
.downstream/.installed: examples/downstream/requirements.txt examples/downstream/verl-requirements.txt
	rm -rf .downstream
	$(BIN)/pip install --quiet --no-deps --no-compile --target .downstream --requirement $<
	$(BIN)/pip install --quiet --no-deps --no-compile --target .downstream/for-axolotl triton==3.7.1
	$(BIN)/pip install --quiet --no-deps --no-compile --target .downstream/for-torchtune torchao==0.15.0
	$(BIN)/pip install --quiet --no-deps --no-compile --target .downstream/for-verl --requirement $(word 2,$^)
	touch $@

DOWNSTREAM := PYTHONPATH=$(CURDIR):$(CURDIR)/.downstream
TORCHTUNE := $(DOWNSTREAM):$(CURDIR)/.downstream/for-torchtune
VERL := $(DOWNSTREAM):$(CURDIR)/.downstream/for-verl
PYTEST_ALONE := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest

downstream: setup .downstream/.installed
	PATH="$(abspath $(BIN)):$$PATH" seqcheck matrix examples/run/matrix.toml \
		--out seqcheck-results/commands
	$(DOWNSTREAM) $(BIN)/seqcheck matrix examples/downstream/matrix.toml \
		--out seqcheck-results/downstream
	$(TORCHTUNE) $(BIN)/seqcheck matrix examples/downstream/torchtune.toml \
		--out seqcheck-results/torchtune
	$(DOWNSTREAM) $(PYTEST_ALONE) examples/downstream --ignore-glob '*torchtune.py' --ignore-glob '*verl.py'
	$(TORCHTUNE) $(PYTEST_ALONE) examples/downstream/test_torchtune.py
	$(VERL) $(BIN)/seqcheck matrix examples/downstream/verl.toml --out seqcheck-results/verl
	$(VERL) $(PYTEST_ALONE) examples/downstream/test_verl.py

# The table is written even if a cell was unexpected. It keeps what earlier runs found of other cells.
hunt: setup
	PATH="$(abspath $(BIN)):$$PATH" seqcheck matrix examples/run/trainers/matrix.toml \
		--out seqcheck-results/trainers $(ARGS); \
		code=$$?; $(BIN)/python results/trainers.py && exit $$code

mutants: setup
	$(BIN)/python benchmarks/mutants/run.py

models: setup
	$(BIN)/python results/models.py

templates: setup
	$(BIN)/python results/templates.py

trl-changes: setup
	PATH="$(abspath $(BIN)):$$PATH" python results/trl_changes.py
