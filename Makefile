PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
BENCHMARKS := slow_link moves loopback long_link memory startup

.PHONY: install demo test lint format bench $(BENCHMARKS:%=bench-%) clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "streamgrid needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q streamgrid
	touch $@

demo: $(INSTALLED)
	$(BIN)/streamgrid demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

.NOTPARALLEL:
bench: $(BENCHMARKS:%=bench-%)

$(BENCHMARKS:%=bench-%): bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(ARGS)

clean:
	rm -rf .venv .*_cache .hypothesis build dist
