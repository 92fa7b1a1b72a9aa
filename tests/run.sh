#!/usr/bin/env bash
# Installs what the tests need into .venv and .tools, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

[[ -x .venv/bin/pip ]] || python3 -m venv .venv
[[ -x .venv/bin/uv ]] || .venv/bin/pip install --quiet uv
.venv/bin/uv pip install --quiet --compile-bytecode --python .venv/bin/python --editable ".[test]"

# An S3 server and the validators of deploy/. Tests skip, with a reason, where a program is missing.
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
if [[ -n $conda && ! -e .tools/bin/weed ]]; then
    "$conda" create --yes --quiet --prefix "$PWD/.tools/env" --override-channels --channel conda-forge \
        seaweedfs kubernetes-client docker-compose
    mkdir -p .tools/bin
    ln -sf ../env/bin/{weed,kubectl,docker-compose} .tools/bin/
fi

exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile "$@"
