"""The server image, which has no torch."""

import pytest

from engines.docker import build_image
from engines.training import write_project


@pytest.fixture(scope="module")
def in_image(sandbox, server_image):
    """Runs a script in a read-only container that has no network, and returns the result."""
    write_project(sandbox, "/work/image", "/work/image/data")
    config = "datasets: {train: {pipeline: {type: torch_dataset, factory: 'builtins:list'}}}"
    sandbox.path("/work/image/torch.yaml").write_text(config)
    sandbox.run("chown -R 10001 /work/image")
    run = "docker run --rm --network none --read-only --tmpfs /tmp --tmpfs /cache:mode=1777"
    run += " --volume /work/image:/work/image --workdir /work/image --entrypoint bash"
    return lambda script: sandbox.attempt(f'{run} {server_image} -ec "$SCRIPT"', env={"SCRIPT": script})


def test_it_is_under_800_mb(sandbox, server_image):
    size = int(sandbox.run(f"docker image inspect --format '{{{{.Size}}}}' {server_image}"))
    print(f"{size / 1e6:.0f} MB")
    assert size < 800e6


def test_only_torch_is_missing_from_its_requirements(in_image):
    (complaint,) = in_image("pip check").stdout.splitlines()
    assert "requires torch, which is not installed" in complaint


def test_its_kernels_are_compiled(in_image):
    result = in_image("batchserver check --config imagenet_pyramid.yaml >&2; find /cache -name '*.kernel'")
    assert result.returncode == 0 and not result.stdout, result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "credentials /tmp/credentials",
        "init data --output /tmp/new.yaml && batchserver check --config /tmp/new.yaml",
        "check --config train.yaml --all",
        "index --config train.yaml && batchserver index --config train.yaml --verify",
        "warm --config train.yaml datasets.train.cache.dir=/cache/c datasets.train.cache.size=50MB",
        "prepare --config imagenet_pyramid.yaml datasets.train.prepared=/tmp/prepared",
        "preview --config train.yaml --output /tmp/sheet.png",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_command_works(in_image, command):
    result = in_image(f"batchserver {command}")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("bench --config train.yaml", "EXTRA=torch"),
        ("plan --config train.yaml --gpus 8 --step-time 1", "EXTRA=torch"),
        ("replay --config train.yaml", "EXTRA=torch"),
        ("check --config torch.yaml", "torch"),
        ("init data --model someone/something --output /tmp/new.yaml", "`models` extra"),
        ("init hf://datasets/someone/something --output /tmp/new.yaml", "`hub` extra"),
    ],
    ids=["bench", "plan", "replay", "torch_dataset", "model", "hub"],
)
def test_a_command_names_what_to_install(in_image, command, advice):
    result = in_image(f"HF_ENDPOINT=http://127.0.0.1:9 HF_TOKEN=dummy batchserver {command}")
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert advice in result.stderr and "install" in result.stderr


def test_all_extras_can_be_combined(sandbox, docker):
    options = "--target dependencies --build-arg EXTRA=hub,models,photos,video"
    run = f"docker run --rm --network none {build_image(sandbox, 'batchserver-extras', options)}"
    sandbox.run(f"{run} pip check")
    sandbox.run(f"{run} python -c 'import av, diffusers, huggingface_hub, pillow_heif, torch, transformers'")
