PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# Two test processes share the cores, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo quick test lint constraints

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/toolgrove demo

test: $(READY)
	$(PYTEST)

# Most tests that need no Ray, browser or download.
quick: $(READY)
	$(PYTEST) @tests/quick.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Pins what is installed in .venv. The torch pin names no build, so each machine takes its own.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/^(torch==[0-9.]+)\+.*/\1/' > constraints.txt
