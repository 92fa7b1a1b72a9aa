#!/usr/bin/env bash
# Installs what the tests need into .venv and .tools, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The tests start hundreds of processes, and each would compile its imports anew.
unset PYTHONDONTWRITEBYTECODE

tests/install.sh

# Files go in their own order, so that each worker starts a folder's shared server only once.
exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
