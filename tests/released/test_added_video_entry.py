"""Pins of a recipe's `video` entry: what names its index and cache, its buckets, and its draws.

The values were recorded from the commit that added it. The video's bytes depend on the encoder's build, so
frames are pinned by the numbers that they show.
"""

from batchserver import LocalLoader
from support.pipeline_checks import pipeline
from support.toys import config_of
from support.videos import numbers, write_video

BATCH = {
    "x": {
        "video": ["video", "image"],
        "frames": [5, 1],
        "fps": 10,
        "start": "random",
        "views": 2,
        "steps": [{"resize": [48, 64]}, {"random_crop": [46, 62]}],
        "dtype": "uint8",
        "channels_last": True,
        "as_stored": True,
    },
    "offset": {"crop_offset": "x"},
}


def test_identities_and_buckets():
    recipe = pipeline("recipe", batch=BATCH, color_profile="ignore")
    assert recipe.identity() == {
        "batch": [
            [
                "x",
                {
                    "views": 2,
                    "dtype": "uint8",
                    "channels_last": True,
                    "video": ["video", "image"],
                    "frames": [1, 5],
                    "fps": 10.0,
                    "start": "random",
                    "steps": [["resize", 1, {"size": [48, 64]}], ["random_crop", 1, {"size": [46, 62]}]],
                },
            ],
            ["offset", {"crop_offset": "x"}],
        ]
    }
    assert recipe.selection_identity() == {
        "recipe_clip_size": [46, 62],
        "recipe_entries": [{"video": ["video", "image"], "frames": [1, 5], "fps": 10.0}],
    }
    assert recipe.bucket({"videos": {"video": {"frames": 24, "microseconds": 1_000_000}}}) == (5, 46, 62)
    assert recipe.bucket({"videos": {}}) == (1, 46, 62)


def test_draws(tmp_path):
    write_video(tmp_path / "data/a.mp4", frames=48)
    source = {"type": "folder", "root": str(tmp_path / "data")}
    config = config_of({"source": source, "pipeline": {"type": "recipe", "batch": BATCH}})
    with LocalLoader(config, batch_size=1, seed=7) as loader:
        (batch,) = loader
    assert [numbers(view) for view in batch["x"][0]] == [[0, 2, 4, 7, 9], [33, 35, 37, 40, 42]]
    assert batch["offset"].tolist() == [[[1, 2], [2, 1]]]
