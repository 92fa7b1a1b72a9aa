#!/usr/bin/env bash
# Installs what the tests need into .venv and .tools.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_packages() {
    [[ -x .venv/bin/pip ]] || python3 -m venv .venv
    [[ -x .venv/bin/uv ]] || .venv/bin/pip install --quiet uv
    .venv/bin/uv pip install --quiet --python .venv/bin/python --editable ".[test]"
}

# An S3 server, the validators of deploy/, and a current FFmpeg.
# Tests skip, with a reason, where a program is missing.
install_programs() {
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    if [[ -n $conda && ! -e .tools/bin/helm ]]; then
        rm -rf .tools/env
        "$conda" create --yes --quiet --prefix "$PWD/.tools/env" --override-channels --channel conda-forge \
            seaweedfs kubernetes-helm docker-compose ffmpeg
        mkdir -p .tools/bin
        ln -sf ../env/bin/{weed,helm,docker-compose,ffmpeg} .tools/bin/
    fi
}

install_programs &
programs=$!
install_packages
wait $programs
