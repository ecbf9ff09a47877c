PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin

.PHONY: demo test lint soak bench check-install

demo: .venv-demo/installed
	$(DEMO)/python examples/quickstart.py

test: .venv/installed
	$(DEV)/python -m pytest

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict a2al
	$(DEV)/lint-imports --no-cache

soak: .venv/installed
	$(DEV)/python -m pytest -m scaled --soak --timeout 1800 -rP

bench: .venv/installed
	$(DEV)/python -m benchmarks

check-install: .venv/installed
	$(DEV)/python tests/lab/check_install.py

# The demo has an environment of its own, with no extras, so it shows what a user gets.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/python -m pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(DEV)/python -m pip install --quiet --editable '.[dev]'
	touch $@
