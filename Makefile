PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed

.PHONY: demo docs test test-slow lint

demo: $(INSTALLED)
	PATH="$(BIN):$$PATH" python examples/tutorial.py "demo/$$(date +%Y%m%d-%H%M%S)"

docs: $(INSTALLED)
	PATH="$(BIN):$$PATH" mkdocs build --strict

test: $(INSTALLED)
	"$(BIN)/pytest" -q -n auto --maxprocesses 4 --dist loadfile -m "not slow"

test-slow: $(INSTALLED)
	"$(BIN)/pytest" -q -n auto --maxprocesses 4 -m slow

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install -q -c constraints.txt -e ".[dev]"
	touch $@
