PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs
demo: .venv/installed
	$(BIN)/sb3-constraints demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs
	@echo "Open build/docs/index.html"

# The lock file is a set of constraints, so pip still installs whatever else the platform needs.
.venv/installed: setup.cfg requirements-dev.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c requirements-dev.lock -e ".[dev]"
	touch $@
