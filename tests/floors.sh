#!/usr/bin/env bash
# Installs the oldest Python and packages that pyproject.toml allows, and runs a smoke test on them.
# Run it after changing a bound. It is not part of CI, because it installs a second torch.
#
#   tests/floors.sh [FOLDER]      the environment; by default .venv-floors. Run tests/run.sh first, for uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

environment=${1:-$PWD/.venv-floors}
python=$environment/bin/python
uv=$(command -v uv || echo .venv/bin/uv)

# Every `"name>=version` of the project, outside the tests' own tools, becomes name==version.
floors=$(sed '/^test = /,$d' pyproject.toml | grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/"//; s/>=/==/')
oldest_python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
oldest_torch=$(sed -n 's/^torch==//p' <<<"$floors")

if [[ ! -x $python ]]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    if [[ -n $conda ]]; then
        # PyPI's torch for Linux brings gigabytes of CUDA libraries.
        "$conda" create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge \
            "python=$oldest_python" "pytorch-cpu==$oldest_torch"
    else
        "$uv" venv --python "$oldest_python" "$environment"
    fi
fi
if [[ -d $environment/conda-meta ]]; then
    # That build calls itself 2.3.0.post100 or so, which a pin would replace.
    floors=$(grep -v '^torch==' <<<"$floors")
fi
# shellcheck disable=SC2086
"$uv" pip install --quiet --python "$python" --editable ".[models,video]" $floors boto3 hypothesis pytest pytest-timeout

unset PYTHONPATH
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export XDG_CACHE_HOME=$scratch/cache

# A server feeds the example trainer, which then resumes from its checkpoint.
for steps in 2 4; do
    PYTHON=$python examples/quickstart.sh --steps $steps --checkpoint "$scratch/checkpoints"
done
# The wire, the pickles, the kernels, storage, video, and a batch of every source and pipeline.
# Left out are inputs that old packages cannot make or read: a saved uint16 tensor, a newer tokenizer's files.
"$python" -m pytest -q -p no:cacheprovider \
    -k "not (newer_dtypes or text_image_tokenized or bucketed_captions_encoded)" \
    tests/protos/test_codec.py \
    tests/server/formats/test_pickles.py \
    tests/server/simd/test_compiler.py \
    tests/server/sources/columnar/test_against_pyarrow.py \
    tests/server/storage/test_real_services.py \
    tests/server/video/test_{bad_videos,frames}.py \
    tests/released/test_added_{clips,packs}.py \
    tests/released/test_cases.py::test_batches
