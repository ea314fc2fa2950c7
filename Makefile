PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ECOSYSTEM_VENV ?= .venv-ecosystem
export OMP_NUM_THREADS := 1

.PHONY: demo test test-slow test-ecosystem test-versions test-install lint bench

demo: $(VENV)/.demo
	$(BIN)/python -m lightning_distpart.demo $(ARGS)

test: lint
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" --ignore tests/ecosystem $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 -m slow --ignore tests/ecosystem $(ARGS)

# Other libraries' loaders, in an environment of its own, so that the other tests run without those libraries.
# A file stays in one process, because the tests of a set-up share its runs.
test-ecosystem:
	$(MAKE) VENV=$(ECOSYSTEM_VENV) $(ECOSYSTEM_VENV)/.ecosystem
	$(ECOSYSTEM_VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile tests/ecosystem $(ARGS)

# The newest Lightning in the usual environment, then the oldest in one of its own.
test-versions: test test-slow
	$(MAKE) VENV=.venv-oldest PINS="lightning==2.5.0 pytorch-lightning==2.5.0" .venv-oldest/.test
	.venv-oldest/bin/python -m pytest --numprocesses 2 $(ARGS)

# The last commit as a built wheel, then from a git URL, each running the demo away from this folder.
test-install:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cd "$$work"; $(PYTHON) -m venv venv; \
	git clone --quiet "$(CURDIR)" source; venv/bin/pip wheel --quiet --no-deps ./source; rm -rf source; \
	for package in "$$(ls *.whl)[demo]" "lightning-distpart[demo] @ git+file://localhost$(CURDIR)"; do \
		venv/bin/pip install --quiet --constraint "$(CURDIR)/constraints.txt" "$$package"; \
		venv/bin/python -m lightning_distpart.demo; \
		venv/bin/pip uninstall --quiet --yes lightning-distpart; \
	done

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that pip runs only when the requirements change.
$(VENV)/.bench $(VENV)/.demo $(VENV)/.ecosystem $(VENV)/.test: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]" $(PINS)
	touch $@
