PYTHON ?= python3
BIN := .venv/bin
# Tests mostly wait on servers, so more workers than cores pays.
WORKERS ?= 4
KAFKA_PORT ?= 9092

.PHONY: chaos bench help demo docs docs-serve test test-all lint kafka

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: .venv/installed ## Run the example shop until Ctrl-C; PORT=8000 is the admin's, and BROKER=database needs no broker
	@exec $(BIN)/python -m project.demo

test: .venv/installed-dev ## Run the tests and list those skipped; ARGS="..." goes to pytest
	@# Hundreds of processes start, and with PYTHONDONTWRITEBYTECODE each would compile the package.
	@$(BIN)/python -m compileall -q eventbus project tests
	$(BIN)/python -m pytest -q --ds project.settings project
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m 'not slow' $(ARGS)

test-all: test .venv/installed-all ## Also run the slow tests, and those that need more servers
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow --ignore tests/test_matrix.py $(ARGS)
	$(BIN)/python -m pytest tests/test_matrix.py

lint: .venv/installed-dev ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev ## Build the manual into site/; a broken link or anchor fails it
	$(BIN)/zensical build --clean --strict

docs-serve: .venv/installed-dev ## Serve the manual, with its search, on 127.0.0.1:8001 until Ctrl-C
	@exec $(BIN)/zensical serve --dev-addr 127.0.0.1:8001

chaos: .venv/installed-dev ## Kill, freeze and cut off processes under load, then audit the effects; ARGS="--broker database" needs no Kafka
	$(BIN)/python -u -m tests.chaos $(ARGS)

bench: .venv/installed-dev ## Compare with other consumers and job queues; ARGS="--help" lists the choices
	$(BIN)/python -u -m benchmarks $(ARGS)

kafka: .venv/installed ## Run Apache Kafka on 127.0.0.1:9092 until Ctrl-C (needs Java 17 and Maven)
	@exec $(BIN)/python -m tests.services kafka --kafka-port $(KAFKA_PORT)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("eventbus needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt
	@touch $@

.venv/installed-dev: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[demo,dev]'
	@touch $@ .venv/installed

.venv/installed-all: .venv/installed-dev
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[demo,dev,test-all]'
	@touch $@
