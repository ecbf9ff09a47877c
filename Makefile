PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
NEWEST ?=
ONLY ?=
SEEDS ?= 2000
FUZZ_SECONDS ?= 600

# Packages are compiled as they are first used, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint soak simulate fuzz bench docs check-install check-versions

demo: .venv-demo/installed
	$(DEMO)/python examples/quickstart.py

test: .venv/installed
	$(DEV)/python -m pytest -n 4 --dist worksteal

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict a2al tests/support/blocking_types.py
	$(DEV)/lint-imports --no-cache

soak: .venv/installed
	$(DEV)/python -m pytest -m 'scaled or slow' --soak --timeout 1800 -rP

simulate: .venv/installed
	$(DEV)/python -m a2al.testing --count $(SEEDS)

# atheris has wheels for few systems, so it is not among the extras.
fuzz: .venv/installed
	$(DEV)/python -m pip install --quiet atheris
	$(DEV)/python -m tests.fuzz | xargs -P 2 -I NAME $(DEV)/python -m tests.fuzz NAME -max_total_time=$(FUZZ_SECONDS)

# `make bench ONLY="rooms nat"` runs those sections in place of the default ones.
bench: .venv/installed
	$(DEV)/python -m benchmarks $(if $(ONLY),--only $(ONLY))

# The site, in build/docs. A cached page would not repeat its warnings, so every page is read afresh.
docs: .venv/installed
	$(DEV)/python -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs

check-install: .venv/installed
	$(DEV)/python tests/support/check_install.py

check-versions: .venv/installed
	$(DEV)/python -m pip install --quiet uv
	$(DEV)/python -m tests.support.check_versions $(NEWEST)

# The demo has an environment of its own, with no extras, so it shows what a user gets.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(DEV)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@
