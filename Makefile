PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MESSAGES ?= 100000
SEEDS ?= 1 2 3
STORE ?= postgres
SABOTAGES ?= done-marks versions fencing blocking shared-transaction relay-order send-before-delete \
	timer-cancelling batch-rollback kafka-order send-before-offset
# Twice the cores of a small machine, since many tests wait for another process.
JOBS ?= 4
PYTEST = $(BIN)/pytest -q -n $(JOBS) --dist worksteal

.PHONY: test quick lint demo chaos sabotage bench

test: $(VENV)/.ready
	$(PYTEST)

quick: $(VENV)/.ready
	$(PYTEST) -m quick

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.ready
	$(BIN)/python -m examples.shop.demo

chaos: $(VENV)/.ready
	for seed in $(SEEDS); do $(BIN)/python -m tests.chaos --store $(STORE) --messages $(MESSAGES) --seed $$seed || exit 1; done

sabotage: $(VENV)/.ready
	for name in $(SABOTAGES); do $(BIN)/python -m tests.chaos --messages 1000 --without $$name || exit 1; done

bench: $(VENV)/.ready
	$(BIN)/python -m tests.bench --write

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q -e ".[all]" --group dev
	touch $@
