PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test long lint matrix rehearsal gpu regressions grid bench bench-release downstream mutants models templates

setup: .venv/.installed

# torch goes in first and alone, so that no other package chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --constraint constraints.txt --editable ".[hf,deepspeed,dev]"
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

long: setup
	$(BIN)/pytest -m long

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: setup
	$(BIN)/seqcheck matrix

rehearsal: setup
	$(BIN)/seqcheck matrix matrix/gpu.toml --device rehearsal --out seqcheck-results/rehearsal $(ARGS)

# A GPU machine may have no network, so this installs nothing. Without .venv it uses $(PYTHON).
gpu:
	timeout 590 $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m seqcheck matrix \
		matrix/one-gpu.toml --device cuda --out seqcheck-results/gpu $(ARGS)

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

mutants: setup
	$(BIN)/python benchmarks/mutants/run.py

models: setup
	$(BIN)/python docs/models.py

templates: setup
	$(BIN)/python docs/templates.py
