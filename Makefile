PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export OMP_NUM_THREADS := 1

.PHONY: demo test test-versions lint bench

demo: $(VENV)/.demo
	$(BIN)/python -m lightning_distpart.demo $(ARGS)

test: lint
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

# The newest Lightning in the usual environment, then the oldest in one of its own.
test-versions: test
	$(MAKE) VENV=.venv-oldest PINS="lightning==2.5.0 pytorch-lightning==2.5.0" .venv-oldest/.test
	.venv-oldest/bin/python -m pytest --numprocesses 2 $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that pip runs only when the requirements change.
$(VENV)/.bench $(VENV)/.demo $(VENV)/.test: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]" $(PINS)
	touch $@
