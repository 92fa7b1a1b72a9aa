# What tests/floors.sh and tests/newest.sh share: a second environment, and a smoke test in it.
# They source this file in the project's root, and may keep temporary files in $scratch.

unset PYTHONPATH PYTHONDONTWRITEBYTECODE
uv=$(command -v uv || echo .venv/bin/uv)
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# create_environment FOLDER [PYTHON_VERSION TORCH_VERSION]: without versions, the newest Python that has a torch.
create_environment() {
    if [[ -n $conda ]]; then
        # PyPI's torch for Linux brings gigabytes of CUDA libraries.
        "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
            "python${2:+=$2}" "pytorch-cpu${3:+==$3}"
    else
        "$uv" venv --managed-python --python "${2:-3}" "$1"
    fi
}

# install_project PYTHON [ARGUMENTS OF `uv pip install`]
install_project() {
    "$uv" pip install --quiet --python "$1" --editable ".[models,video]" "${@:2}" \
        boto3 hypothesis pytest pytest-timeout
    "$1" --version
    "$uv" pip freeze --quiet --python "$1" | grep -iE '^(av|grpcio|numba|numpy|pillow|pyarrow|pydantic)=='
}

# smoke_test PYTHON [ARGUMENTS OF PYTEST]
smoke_test() {
    export XDG_CACHE_HOME=$scratch/cache

    # A server feeds the example trainer, which then resumes from its checkpoint.
    for steps in 2 4; do
        PYTHON=$1 examples/quickstart.sh --steps $steps --checkpoint "$scratch/checkpoints"
    done
    # The wire, the pickles, the kernels, storage, video, and a batch of every source and pipeline.
    "$1" -m pytest -q -p no:cacheprovider "${@:2}" \
        tests/protos/test_codec.py \
        tests/server/formats/test_pickles.py \
        tests/server/simd/test_compiler.py \
        tests/server/sources/columnar/test_against_pyarrow.py \
        tests/server/storage/test_real_services.py \
        tests/server/video/test_{animations,bad_videos,display,frames}.py \
        tests/released/test_added_{clips,packs}.py \
        tests/released/test_cases.py::test_batches
}
