PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

.PHONY: install demo test lint bench lock

# pip does not compile an editable install. Where PYTHONDONTWRITEBYTECODE is set, every command would do that again.
install: .venv/installed
	@$(BIN)/python -m compileall -q bulkgen

demo: .venv/demo
	@$(BIN)/python scripts/demo.py $(DEMO_FLAGS)

# Four workers keep two cores busy, because many tests wait for a lease or a server. tests/conftest.py sets the order.
test: .venv/dev
	$(BIN)/pytest -q -n 4 --dist loadgroup --no-loadscope-reorder --combinations=some $(TEST_FLAGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/lint_pages.py

bench: .venv/dev
	$(BIN)/python benchmarks/run.py $(BENCH_FLAGS)

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o requirements-dev.txt

.venv/installed: pyproject.toml requirements-dev.txt
	@echo "Installing bulkgen and its libraries into .venv"
	@$(PYTHON) -m venv .venv
	@$(PIP) -c requirements-dev.txt -e .
	@touch $@

.venv/demo: .venv/installed
	@$(PIP) -c requirements-dev.txt gguf huggingface-hub
	@touch $@

.venv/dev: .venv/installed
	$(PIP) -r requirements-dev.txt
	@touch $@
