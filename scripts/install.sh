#!/bin/sh
# Sets up .venv from requirements.lock. Set PYTHON to choose the interpreter.
set -eu

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        is_supported "$PYTHON" && echo "$PYTHON"
        return
    fi
    for candidate in python3.11 python3 python; do
        is_supported "$candidate" && echo "$candidate" && return
    done
    command -v uv >/dev/null && uv python find 3.11 2>/dev/null
}

if ! is_supported .venv/bin/python; then
    if ! python=$(find_python); then
        found=$("${PYTHON:-python3}" --version 2>/dev/null) || found="no Python"
        cat >&2 <<MESSAGE
dpads needs Python 3.11 (TensorFlow 2.14 runs on nothing newer), but found $found.
Install it, for example with \`uv python install 3.11\`, \`pyenv install 3.11\` or
\`apt install python3.11-venv\`. If it is not on PATH, run: make PYTHON=/path/to/python3.11
MESSAGE
        exit 1
    fi
    if ! "$python" -m venv --clear .venv; then
        rm -rf .venv
        echo "$python cannot make a virtual environment. On Debian or Ubuntu: apt install python3.11-venv" >&2
        exit 1
    fi
fi

echo "Installing into .venv; the first time takes a few minutes." >&2
if command -v uv >/dev/null; then
    install="uv pip install --python .venv/bin/python --compile-bytecode --quiet --no-deps"
else
    install=".venv/bin/python -m pip install --quiet --no-deps --no-compile"
    # pip takes one package at a time, so three share the list. What fails here is tried again below.
    grep -v '^setuptools=' requirements.lock | xargs -n 12 -P 3 $install || true
fi
$install -r requirements.lock
$install --no-build-isolation -e .
