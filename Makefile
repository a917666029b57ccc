BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all install lint lock

demo: install
	$(BIN)/dpads demo

test: lint
	$(PYTEST) --quick

test-all: lint
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): requirements.lock setup.cfg scripts/install.sh
	PYTHON="$(PYTHON)" sh scripts/install.sh
	touch $@

# Needs uv. TFF is appended by hand because no resolver can install it; see setup.cfg.
lock:
	uv pip compile setup.cfg --all-extras --python-version 3.11 --no-header --no-annotate \
		--quiet --output-file requirements.lock
	echo tensorflow-federated==0.87.0 >> requirements.lock
