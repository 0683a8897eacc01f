PYTHON ?= python3
PEERS_PYTHON ?= python3.12
PROFILE ?= paper
BIN := .venv/bin

# Its source does not say that it needs SWIG, so pip's isolated build would fail.
build_box2d = $(1)/bin/pip install --quiet setuptools "swig==4.*" && \
	PATH="$(CURDIR)/$(1)/bin:$$PATH" CFLAGS="-O2 -g0" CXXFLAGS="-O2 -g0" \
	$(1)/bin/pip install --quiet --no-build-isolation box2d-py==2.3.8

.PHONY: book test test-lowest lab bench

book: .venv/with-book .venv/with-lander
	$(BIN)/cllib run --profile $(PROFILE)
	$(BIN)/cllib book

test: .venv/with-book .venv/with-lander .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude '*.ipynb' --exclude '*.md' .
	$(BIN)/mypy
	$(BIN)/cllib verify
	$(BIN)/pytest -n auto --dist loadscope --nbval --nbval-current-env notebooks tests

# The lowest version of each dependency that pyproject.toml admits, in an environment of its own.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	$(call build_box2d,.venv-lowest)
	.venv-lowest/bin/uv pip install --python .venv-lowest --resolution lowest-direct --editable ".[book,lander,test]"
	.venv-lowest/bin/cllib verify --no-openings
	.venv-lowest/bin/pytest -n auto --dist loadscope tests

lab: .venv/with-book .venv/with-lander .venv/with-lab
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks \
		--ContentsManager.pre_save_hook=cllib.book.lab.before_save

bench: .venv/with-book .venv/with-lander .venv-peers/installed
	$(BIN)/python -m benchmarks

.venv-peers/installed: benchmarks/peers.txt
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Box2D is built from its source. Without a compiler the book only lacks its film of the landers.
.venv/with-lander: pyproject.toml | .venv/with-book
ifneq ($(shell command -v $(CXX)),)
	$(call build_box2d,.venv)
	$(BIN)/pip install --quiet --editable ".[lander]"
	touch $@
endif

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
