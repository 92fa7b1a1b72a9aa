import numpy as np
import pytest
from scipy import stats

from batchserver.core.errors import ConfigError
from support.pipeline_checks import batch_of, layout, pipeline, record


def items(*indices):
    return [record({}, str(index), index=index) for index in indices]


def test_pixels_are_standard_normal_and_captions_carry_the_index():
    made = pipeline("synthetic", center_crop_h_w="64, 48")
    batch = batch_of(made, items(7, 99_999))
    assert made.length() == 100_000
    assert layout(batch) == {"images": (np.float32, 2, 64, 48, 3), "captions": (str, 2)}
    assert [caption.split()[-1] for caption in batch["captions"]] == ["7", "99999"]
    assert stats.kstest(batch["images"].ravel(), "norm").pvalue > 0.001
    assert abs(np.corrcoef(batch["images"].reshape(2, -1))[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("image_key", "text_key", "keys", "image_shape", "text_shape"),
    [
        ("images_encoded", "captions_encoded", {}, (8, 8, 6), (80, 768)),
        ("images_moments", "captions_encoded", {}, (1, 8, 8, 6), (80, 768)),
        ("images_moments", "captions_clip_encoded", {}, (8, 8, 6), (77, 768)),
        ("images_encoded", "clip_encoded", {"seq_len": 5, "context_dim": 9}, (8, 8, 6), (5, 9)),
    ],
)
def test_precached_shapes(image_key, text_key, keys, image_shape, text_shape):
    size = {"augmentations": {"center_crop_h_w": "64, 50"}}
    made = pipeline("synthetic", first_stage_key=image_key, cond_stage_key=text_key, **size, **keys)
    assert layout(batch_of(made, items(0, 1))) == {
        image_key: (np.float32, 2, *image_shape),
        text_key: (np.float32, 2, *text_shape),
    }


@pytest.mark.parametrize("keys", [{"first_stage_key": "x_moments"}, {"cond_stage_key": "x_encoded"}])
def test_image_and_text_are_both_precached_or_neither(keys):
    with pytest.raises(ConfigError, match="both precached or neither"):
        pipeline("synthetic", **keys)
