PYTHON ?= python3
PROFILE ?= paper
BIN := .venv/bin

.PHONY: book test lab bench

book: .venv/with-book
	$(BIN)/cllib run --profile $(PROFILE)
	$(BIN)/cllib book

test: .venv/with-book .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude '*.ipynb' --exclude '*.md' .
	$(BIN)/mypy
	$(BIN)/cllib verify
	$(BIN)/pytest -n auto --dist loadscope --nbval --nbval-current-env notebooks tests

lab: .venv/with-book .venv/with-lab
	$(BIN)/jupyter lab notebooks

bench: .venv/with-book .venv/with-bench
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
