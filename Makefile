PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ECOSYSTEM_VENV ?= .venv-ecosystem
XLA_VENV ?= .venv-xla
APART := --ignore tests/cluster --ignore tests/ecosystem --ignore tests/xla
export OMP_NUM_THREADS := 1

.PHONY: demo test test-slow test-cluster test-ecosystem test-gpu test-xla test-versions test-install lint bench docs notebooks picture

demo: $(VENV)/.demo
	$(BIN)/python -m lightning_distpart.demo $(ARGS)

test: lint
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" $(APART) $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 -m slow $(APART) $(ARGS)

# Real torchrun agents on three hosts, which are network namespaces. It is skipped without the right to make those.
test-cluster: $(VENV)/.test
	$(BIN)/python -m pytest -rs tests/cluster $(ARGS)

# Other libraries' loaders, in an environment of its own, so that the other tests run without those libraries.
# A file stays in one process, because the tests of a set-up share its runs.
test-ecosystem:
	$(MAKE) VENV=$(ECOSYSTEM_VENV) $(ECOSYSTEM_VENV)/.ecosystem
	# These two ask for torchvision and older versions of others. The extra has what their datasets really need.
	$(ECOSYSTEM_VENV)/bin/python -m pip install --quiet --no-deps litdata mosaicml-streaming
	$(ECOSYSTEM_VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile tests/ecosystem $(ARGS)

# What make test runs on the CPU, on this machine's GPUs. Without any, it is skipped.
test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -rs --gpu tests/platforms/test_devices.py -k cuda $(ARGS)

# torch_xla on its CPU runtime. It needs its own, older torch, which takes several GB, and Python's shared library.
test-xla: $(XLA_VENV)/.xla
	LD_LIBRARY_PATH="$$($(XLA_VENV)/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
		$(XLA_VENV)/bin/python -m pytest tests/xla $(ARGS)

$(XLA_VENV)/.xla: pyproject.toml
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/python -m pip install --quiet torch==2.9.0 torch_xla==2.9.0 hypothesis pytest pytest-timeout --editable .
	touch $@

# The floors of pyproject.toml, in an environment of their own, which takes about 6 GB.
OLDEST := torch==2.3.1 lightning==2.5.0 pytorch-lightning==2.5.0 numpy==1.26.4 "torchmetrics==1.0.*" "pyarrow<26"
test-versions: .venv-oldest/.oldest
	.venv-oldest/bin/python -m pytest --numprocesses 2 -m "not slow" $(APART) $(ARGS)

.venv-oldest/.oldest: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet $(OLDEST) --editable ".[test]"
	touch $@

# The last commit as a built wheel, then from a git URL, each run away from this folder.
test-install:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cd "$$work"; $(PYTHON) -m venv venv; \
	git clone --quiet "$(CURDIR)" source; venv/bin/pip wheel --quiet --no-deps ./source; rm -rf source; \
	venv/bin/pip install --quiet --constraint "$(CURDIR)/constraints.txt" "$$(ls *.whl)[demo,examples]"; \
	venv/bin/python -m lightning_distpart.demo; \
	venv/bin/python -m lightning_distpart.examples.language_model --steps 10; \
	venv/bin/python -m lightning_distpart.examples.seq2seq --steps 3; \
	venv/bin/python -m lightning_distpart.examples.stages fit --trainer.max_steps=3; \
	venv/bin/pip uninstall --quiet --yes lightning-distpart; \
	venv/bin/pip install --quiet "lightning-distpart[demo] @ git+file://localhost$(CURDIR)"; \
	venv/bin/python -m lightning_distpart.demo

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

notebooks: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" python notebooks/run.py

picture: $(VENV)/.plot
	$(BIN)/python -m benchmarks.picture

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that pip runs only when the requirements change.
$(addprefix $(VENV)/.,bench demo docs ecosystem plot test): $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
