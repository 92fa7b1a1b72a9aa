#!/usr/bin/env bash
# Installs the oldest Python and packages that pyproject.toml allows, and runs a smoke test on them.
# Run it after changing a bound. It is not part of CI.
#
#   tests/floors.sh [FOLDER]      the environment; by default .venv-floors. Run tests/run.sh first, for uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tests/smoke.sh

environment=${1:-$PWD/.venv-floors}
python=$environment/bin/python

# Every `"name>=version` of the project, outside the tests' own tools, becomes name==version.
floors=$(sed '/^test = /,$d' pyproject.toml | grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/"//; s/>=/==/')
oldest_python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
oldest_torch=$(sed -n 's/^torch==//p' <<<"$floors")

[[ -x $python ]] || create_environment "$environment" "$oldest_python" "$oldest_torch"
if [[ -d $environment/conda-meta ]]; then
    # That build calls itself 2.3.0.post100 or so, which a pin would replace.
    floors=$(grep -v '^torch==' <<<"$floors")
fi
# The `hub` and `photos` extras cannot be installed beside the oldest transformers and Pillow, so they come last.
later='^(huggingface-hub|pillow-heif|pillow-jxl-plugin)=='
# shellcheck disable=SC2046
install_project "$python" $(grep -vE "$later" <<<"$floors")

# Left out are inputs that old packages cannot make or read: a saved uint16 tensor, a newer tokenizer's files.
smoke_test "$python" -k "not (newer_dtypes or text_image_tokenized or bucketed_captions_encoded)"

# shellcheck disable=SC2046
"$uv" pip install --quiet --python "$python" $(grep -E "$later" <<<"$floors")
"$python" -m pytest -q -p no:cacheprovider tests/server/storage/test_hub.py tests/server/formats/test_plugin_formats.py
