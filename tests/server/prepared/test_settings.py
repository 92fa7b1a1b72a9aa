"""A copy serves any settings that apply after `prepare`, and is refused for all others."""

import shutil

import numpy as np
import pytest
from PIL import Image

from batchserver.config.schema import parse_config
from batchserver.core.errors import BatchServerError
from batchserver.datasets.prepared.settings import pipeline_key
from support.images import write_image_folder
from support.pipeline_checks import same
from support.preparing import prepare, story, with_copy
from support.toys import config_of
from support.videos import write_video

STORED = [{"resize": 40}, {"jpeg": {"quality": 90}}]
CROP = {"random_crop": 24}


def recipe(steps, image=(), caption=(), label=(), **keys):
    batch = {
        "x": {"image": "image", "steps": steps, **dict(image)},
        "caption": {"text": "txt", **dict(caption)},
        "y": {"integer": "cls", **dict(label)},
    }
    return {"type": "recipe", "batch": batch, **keys}


def key_of(pipeline, **keys):
    dataset = {"source": {"type": "folder", "root": "data"}, "pipeline": pipeline, **keys}
    return pipeline_key(parse_config(config_of(dataset)).dataset("train"))


@pytest.fixture
def config_with(tmp_path):
    root = write_image_folder(tmp_path / "data", 2, 6, (56, 48))
    for path in list(root.rglob("*.jpg")):
        path.with_suffix(".txt").write_text(f"a, b, {path.stem}")
    return lambda pipeline: config_of(
        {"source": {"type": "image_folder", "root": str(root)}, "pipeline": pipeline}
    )


def assert_one_copy_serves(first, others, tmp_path, **options):
    expected = [story(config, **options) for config in others]
    prepare(with_copy(first, tmp_path / "copy"), tmp_path)
    assert "(0 new)" in prepare(with_copy(others[0], tmp_path / "copy"), tmp_path)
    shutil.rmtree(tmp_path / "data")
    for config, told in zip(others, expected, strict=True):
        served = story(with_copy(config, tmp_path / "copy"), **options)
        assert [step[1:] for step in served] == [step[1:] for step in told]
        assert all(same(step[0], other[0]) for step, other in zip(served, told, strict=True))


def test_one_copy_serves_any_later_steps(config_with, tmp_path):
    others = [
        recipe([*STORED, {"random_resized_crop": 16}, {"color_jitter": {"brightness": 0.4}}], {"views": 2}),
        recipe([*STORED, {"center_crop": 32}], {"dtype": "uint8", "channels_last": True}, as_tuple=True),
        recipe([*STORED, CROP], caption={"dropout": 0.5, "shuffle_tags": True}, label={"one_hot": 2}),
        recipe([*STORED, CROP], batch_steps=[{"mix_up": {"num_classes": 2}}]),
    ]
    assert_one_copy_serves(config_with(recipe([*STORED, CROP])), list(map(config_with, others)), tmp_path)

    too_few_classes = config_with(recipe([*STORED, CROP], label={"one_hot": 1}))
    with pytest.raises(BatchServerError, match=r"has the label 1"):
        story(with_copy(too_few_classes, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("pipeline", "changes"),
    [
        ({"type": "pyramid_flow", "resolution": 32}, {"flip": False, "num_stages": 2, "patch_size": 2}),
        ({"type": "class_conditional", "image_size": 32}, {"flip": False, "negative_label": 5}),
        (
            {"type": "tokenizer_images", "resize_shorter_edge": 40, "crop_size": 32, "labels": "text"},
            {"flip": False, "caption_dropout": 0.5, "normalize_std": [2, 2, 2], "max_tokens": 64},
        ),
    ],
)
def test_one_copy_serves_any_later_keys_of_the_papers(config_with, tmp_path, pipeline, changes):
    assert_one_copy_serves(config_with(pipeline), [config_with(pipeline | changes)], tmp_path, batch_size=4)


def test_clips_that_are_stored_as_pixels_serve_any_later_steps(tmp_path):
    for number in range(6):
        write_video(tmp_path / f"data/{number}.mp4", frames=4, width=32, height=32)

    def config(*steps):
        batch = {"clip": {"video": "video", "frames": 2, "steps": [{"resize": 28}, *steps]}}
        source = {"type": "folder", "root": str(tmp_path / "data")}
        return config_of({"source": source, "pipeline": {"type": "recipe", "batch": batch}})

    with_jpeg = config({"jpeg": {"quality": 50}}, {"random_crop": 16})
    assert_one_copy_serves(config(CROP), [with_jpeg], tmp_path, batch_size=1)


def test_a_colour_step_changes_what_is_stored_for_16_bit_files(tmp_path):
    (tmp_path / "data").mkdir()
    Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32) * 60).save(tmp_path / "data/a.png")

    def config(*steps):
        pipeline = {"type": "recipe", "batch": {"x": {"image": "image", "steps": [CROP, *steps]}}}
        source = {"type": "folder", "root": str(tmp_path / "data")}
        return with_copy(config_of({"source": source, "pipeline": pipeline}), tmp_path / "copy")

    prepare(config(), tmp_path)
    with pytest.raises(BatchServerError, match=r"other settings \(pipeline.batch.x.steps.1"):
        story(config({"color_jitter": {"brightness": 0.4}}))


def test_whatever_changes_the_stored_records_changes_the_key():
    mask = {"channels": 1, "dtype": "uint8"}
    clips = [
        {
            "type": "recipe",
            "batch": {"x": {"video": "video", "frames": [2, 4], "steps": [{"random_crop": n}]}},
        }
        for n in (16, 24)
    ]
    pipelines = [
        recipe([*STORED, CROP]),
        recipe([STORED[0], CROP]),
        recipe([STORED[0], {"center_crop": 24}]),
        recipe([STORED[0], {"jpeg": {"quality": 80}}, CROP]),
        recipe([*STORED, CROP], fidelity="exact"),
        recipe([*STORED, CROP], caption={"dropout": 1}),
        recipe([*STORED, CROP], caption={"choose": "lines"}),
        recipe([*STORED, CROP], {"default": 0}),
        recipe([*STORED, {"random_crop": 16}], {"default": 0}),
        recipe([{"random_resized_crop": 24}], mask),
        recipe([{"random_resized_crop": {"size": 24, "interpolation": "nearest"}}], mask),
        recipe(["fill_bucket"], buckets={"resolution": 256}),
        recipe(["fill_bucket"], buckets={"resolution": 512}),
        *clips,
    ]
    keys = [*map(key_of, pipelines), key_of(pipelines[0], evaluation=True)]
    assert len(set(keys)) == len(keys)


def test_stored_keys_never_change():
    """If this fails, servers would refuse the copies that users have made."""
    pipelines = [
        recipe([*STORED, CROP]),
        recipe(["fill_bucket"], buckets={"resolution": 256}),
        recipe([CROP], {"palette": "indices"}),
        {"type": "pyramid_flow"},
    ]
    assert [key_of(pipeline)[:8] for pipeline in pipelines] == [
        "2b7b12b8",
        "a06d750a",
        "a3250f78",
        "d28f5873",
    ]
