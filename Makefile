PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-engines lint clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "warmturn needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[worker,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/warmturn benchmark-live

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/engines

# Needs WARMTURN_VLLM and WARMTURN_SGLANG_PYTHON: see tests/support/engines.py.
test-engines: $(INSTALLED)
	$(BIN)/pytest -v tests/engines

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .*_cache .hypothesis
