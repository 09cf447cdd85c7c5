#!/bin/sh
# Usage: create_venv.sh [PYTHON]
# Creates .venv with PYTHON, or with the first supported interpreter on PATH. An existing .venv is
# kept if it has the same interpreter version, and replaced otherwise.
set -eu

find_interpreter() {
    probe='import os, sys; sys.version_info < (3, 14) and sys.exit(1); print(os.path.realpath(sys.executable))'
    for candidate in "$@"; do
        # In the repository, pyenv's shims fail unless the version in .python-version is installed.
        for directory in . /; do
            (cd "$directory" && "$candidate" -c "$probe") 2>/dev/null && return
        done
    done
    echo "llmrun requires Python 3.14 or newer (tried: $*); set one with make PYTHON=PATH" >&2
    return 1
}

[ $# -gt 0 ] || set -- python3 python3.14 python3.15
interpreter=$(find_interpreter "$@")

if [ ! -e .venv/bin/pip ] || [ "$(.venv/bin/python -VV 2>&1)" != "$("$interpreter" -VV)" ]; then
    echo "Creating .venv with $("$interpreter" -V)" >&2
    "$interpreter" -m venv --clear .venv
fi
