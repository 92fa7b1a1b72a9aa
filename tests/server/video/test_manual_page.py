"""The examples of the page on video run, and a user's pipeline gets the frames that it asks for."""

import re
from pathlib import Path

import pytest
import yaml
from PIL import Image

from batchserver import Clip, LocalLoader
from support.toys import config_of
from support.videos import numbered_frame, numbers, write_video

PAGE = (Path(__file__).parents[3] / "docs/reference/video.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """The page's recipe and its pipeline, over a video, a video that is too short, and an image."""
    data = tmp_path / "data"
    write_video(data / "long.mp4", frames=30, width=48)
    write_video(data / "short.mp4", frames=6, width=48)
    Image.fromarray(numbered_frame(0, 48, 48)).save(data / "still.png")
    for file in list(data.iterdir()):
        file.with_suffix(".txt").write_text(file.stem)
    (code,) = blocks("python")
    (tmp_path / "my_clips.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    (text,) = blocks("yaml")
    recipe = yaml.safe_load(text.replace("/data/clips", str(data)))["datasets"]["train"]
    return recipe, recipe | {"pipeline": {"type": "my_clips:FramePairs"}}


def test_the_recipe(datasets):
    with LocalLoader(config_of(datasets[0]), batch_size=1) as loader:
        shapes = {batch["captions"][0]: batch["pixel_values"].shape[2:] for batch in loader}
    assert shapes == {"long": (17, 640, 640), "still": (1, 640, 640)}


@pytest.mark.parametrize("keys", [{}, {"cache": {"size": "8MB"}}], ids=["plain", "with a cache"])
def test_a_users_pipeline(datasets, keys, caplog):
    starts = set()
    with LocalLoader(config_of(datasets[1] | keys), batch_size=1, seed=0) as loader:
        for epoch in range(4):
            loader.set_epoch(epoch)
            (batch,) = loader
            first, second = numbers(batch["frames"][0])
            assert second == first + 6
            assert batch["seconds"][0].tolist() == pytest.approx([first / 24, second / 24])
            starts.add(first)
    assert len(starts) > 1
    assert ("the cache takes no more records" in caplog.text) == bool(keys)


def test_the_members_of_clip_are_documented():
    members = {name for name in vars(Clip) if not name.startswith("_")}
    # A recipe's steps go through `moved`, which takes one of the server's own.
    assert members - set(re.findall(r"`(?:Clip\.)?(\w+)", PAGE)) == {"moved"}
