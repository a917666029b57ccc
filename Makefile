# .venv has Python 3.11, TensorFlow 2.14, TF Privacy and TFF.
# .venv-current has Python 3.13 and today's TensorFlow.
BIN := .venv/bin
IN_PARALLEL := --numprocesses 2 --dist loadfile
PYTEST := $(BIN)/pytest $(IN_PARALLEL)
INSTALLER := setup.cfg scripts/install.sh scripts/find_python.sh
LOCK := uv pip compile setup.cfg --all-extras --no-header --no-annotate --quiet

.PHONY: demo docs test test-slow test-long test-all test-current install install-current lint lock

demo: install
	$(BIN)/dpads demo

# A broken link or a malformed docstring fails it.
docs: install
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/sphinx-build --fail-on-warning --keep-going --quiet --conf-dir docs . site
	cp site/README.html site/index.html

test: lint
	$(PYTEST) --quick

test-slow: install
	$(PYTEST) -m slow

test-long: install
	$(PYTEST) -m long

test-all: lint
	$(PYTEST)

# TESTS narrows it, as in: make test-current TESTS="--quick tests/neural"
test-current: install-current
	.venv-current/bin/pytest $(IN_PARALLEL) $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

install-current: .venv-current/installed

.venv/installed: requirements.lock $(INSTALLER)
	PYTHON="$(PYTHON)" sh scripts/install.sh 3.11 $(@D) $<
	touch $@

.venv-current/installed: requirements-current.lock $(INSTALLER)
	PYTHON="$(PYTHON)" sh scripts/install.sh 3.13 $(@D) $<
	touch $@

# Needs uv. TFF is appended by hand because no resolver can install it; see setup.cfg.
lock:
	$(LOCK) --python-version 3.11 --output-file requirements.lock
	echo tensorflow-federated==0.87.0 >> requirements.lock
	$(LOCK) --python-version 3.13 --output-file requirements-current.lock
