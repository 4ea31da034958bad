PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
BENCHMARKS := slow_link moves loopback paths memory startup reactions scale recovery checkpoints \
	records parse latency growth pipe tree watching crowd
# Outside `make bench`: they take long, or need ARGS or a package index.
ON_REQUEST := paper sync state soak video live forecast traces install
BENCH_TARGETS := $(addprefix bench-,$(BENCHMARKS) $(ON_REQUEST))

.PHONY: install demo dist reference test test-lowest test-python fuzz chaos lint format bench \
	$(BENCH_TARGETS) bench-paper-small clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "streamgrid needs Python 3.11 or later: make PYTHON=python3.11")'
	test -e $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q streamgrid
	touch $@

demo: $(INSTALLED)
	$(BIN)/streamgrid demo

dist: $(INSTALLED)
	$(BIN)/python -m build

reference: $(INSTALLED)
	$(BIN)/python -m tests.reference

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# The unit tests again: with the lowest version of each dependency, and on another Python.
test-lowest: $(INSTALLED)
	$(call test_apart,$(BIN)/python,--resolution lowest-direct)

test-python: $(INSTALLED)
	$(call test_apart,$(OTHER_PYTHON))

define test_apart
	$(BIN)/uv venv --quiet --clear --python $(1) .venv/$@
	$(BIN)/uv pip install --quiet --python .venv/$@ $(2) --editable '.[dev]'
	.venv/$@/bin/pytest --numprocesses 2 --dist worksteal tests/unit $(ARGS)
endef

fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	$(BIN)/python -B -m tests.fuzz $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos.series $(ARGS)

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

$(BENCH_TARGETS): bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-records: .venv/.peers

.venv/.peers: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[peers]'
	touch $@

bench-paper-small: $(INSTALLED)
	$(BIN)/python -m benchmarks.paper --bed emulator --scale 0.1 --seeds 1 2 3 --parallel 3 \
		--out results/paper-small $(ARGS)

clean:
	rm -rf .venv .*_cache .hypothesis build dist
