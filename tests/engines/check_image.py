"""The server image, which has no torch."""


def test_it_is_under_800_mb(sandbox, server_image):
    size = int(sandbox.run(f"docker image inspect --format '{{{{.Size}}}}' {server_image}"))
    print(f"{size / 1e6:.0f} MB")
    assert size < 800e6


def test_the_trainer_image_has_torch(sandbox, trainer_image):
    sandbox.run(f"docker run --rm --entrypoint python {trainer_image} examples/train.py --help")
