"""The `jpeg` step equals torchvision's transform, with and without a cache, and followers skip it."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from batchserver import LocalLoader
from batchserver.core.errors import ConfigError
from support.images import encoded, photo
from support.pipeline_checks import batch_of, pipeline, record

PIXELS = np.asarray(photo(107, 75))
FILE = encoded(PIXELS, "PNG")


def compressed(quality, pixels=PIXELS):
    return np.asarray(v2.JPEG(quality)(Image.fromarray(pixels)))


def served(steps, count=1, **entries):
    batch = {"image": {"image": "image", "steps": steps, "dtype": "uint8"}, **entries}
    batch = batch_of(pipeline("recipe", batch=batch, fidelity="exact"), [record({"image": FILE})] * count)
    return {key: np.moveaxis(np.asarray(value), 1, -1) for key, value in batch.items()}


def test_a_follower_gets_the_geometry_but_not_the_loss():
    follower = {"image": "image", "follows": "image", "dtype": "uint8"}
    batch = served([{"center_crop": [61, 93]}, {"jpeg": 20}, {"center_crop": 41}], clean=follower)
    cropped = PIXELS[7:68, 7:100]
    assert np.array_equal(batch["image"][0], compressed(20, cropped)[10:51, 26:67])
    assert np.array_equal(batch["clean"][0], cropped[10:51, 26:67])


def test_a_range_draws_every_quality_in_it():
    images = served([{"center_crop": [75, 107]}, {"jpeg": {"quality": [30, 32]}}], count=40)["image"]
    assert {image.tobytes() for image in images} == {compressed(each).tobytes() for each in (30, 31, 32)}


def test_the_cache_stores_the_jpeg_and_changes_no_batch(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(4):
        (tmp_path / f"photos/{number}.png").write_bytes(encoded(photo(320, 240 + number), "PNG"))
    steps = [{"jpeg": {"quality": 90}}, {"random_resized_crop": 32}]
    dataset = {
        "source": {"type": "folder", "root": str(tmp_path / "photos")},
        "pipeline": {"type": "recipe", "batch": {"image": {"image": "image", "steps": steps}}},
    }

    def two_epochs(**keys):
        config = {"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset | keys}}
        with LocalLoader(config, batch_size=4) as loader:
            return torch.cat([batch["image"] for _ in range(2) for batch in loader]), loader.stats()

    images, stats = two_epochs(cache={"size": 320 * 240 * 3})  # room for only one image's pixels
    assert stats["cache_hits"] == 4
    assert torch.equal(images, two_epochs()[0])


@pytest.mark.parametrize(
    ("quality", "complaint"),
    [(0, "quality"), (101, "quality"), (0.9, "quality"), ([90, 50], r"write \[50, 90\]")],
)
def test_a_wrong_quality_is_refused(quality, complaint):
    with pytest.raises(ConfigError, match=complaint):
        served([{"jpeg": {"quality": quality}}, {"center_crop": 8}])
