import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional as F

from batchserver.core.errors import ConfigError
from batchserver.pipelines.aspect_buckets import AspectBuckets
from support import plain_pipelines as plain
from support.images import encoded, jpeg_bytes, photo
from support.pipeline_checks import batch_of, layout, pipeline, record

SIZES = ("original_size_as_tuple", "target_size_as_tuple", "crop_coords_top_left")
SMALL_BUCKETS = {"resolution": 32, "step": 8}


def sdxl(**keys):
    return pipeline("sdxl", fidelity="exact", **keys)


def pair(data):
    return record({"jpg": data, "txt": b"a cat"})


@pytest.mark.parametrize(("size", "resized"), [((70, 64), [32, 35]), ((64, 70), [35, 32])])
def test_the_square_lies_where_the_batch_says_in_the_flipped_image(size, resized):
    data = jpeg_bytes(*size)
    made = sdxl(augmentations={"resize_smallest_side": 32, "horizontal_flip": True}, true_original_size=False)
    batch = batch_of(made, [pair(data)] * 80)
    assert layout(batch) == {
        "images": (np.float32, 80, 32, 32, 3),
        "captions": (str, 80),
        **dict.fromkeys(SIZES, (np.int64, 80, 2)),
    }
    assert (batch["original_size_as_tuple"] == resized).all()
    assert (batch["target_size_as_tuple"] == 32).all()
    whole = plain.resized(plain.rgb(data), 32)
    seen = set()
    for image, (top, left) in zip(plain.eight_bit(batch["images"]), batch[SIZES[2]].tolist(), strict=True):
        crops = [F.crop(source, top, left, 32, 32).tobytes() for source in (whole, F.hflip(whole))]
        seen.add((top + left, crops.index(image.tobytes())))
    assert seen == {(offset, flipped) for offset in range(4) for flipped in (0, 1)}


def test_the_original_size_is_the_files():
    made = sdxl(augmentations={"resize_smallest_side": 32})
    assert batch_of(made, [pair(jpeg_bytes(90, 50))])["original_size_as_tuple"].tolist() == [[50, 90]]


def test_a_centre_crop_gives_no_square_and_no_sizes():
    batch = batch_of(sdxl(augmentations={"center_crop_h_w": "20, 30"}), [pair(jpeg_bytes(90, 50))])
    assert layout(batch) == {"images": (np.float32, 1, 20, 30, 3), "captions": (str, 1)}


def test_precached_text_joins_the_batch():
    entries = {"prompt_embeds": np.ones((7, 5), np.float16), "pooled": np.arange(3, dtype=np.float32)}
    made = sdxl(precached_text=True, augmentations={"center_crop_h_w": "20, 20"})
    assert made.needs().wanted({"jpg", "png", "txt", "pickle"}) == ["png", "pickle"]
    item = record({"png": encoded(photo(40, 30), "PNG"), "pickle": pickle.dumps(entries)})
    batch = batch_of(made, [item] * 2)
    assert layout(batch) == {
        "images": (np.float32, 2, 20, 20, 3),
        "captions": (str, 2),
        "prompt_embeds": (np.float16, 2, 7, 5),
        "pooled": (np.float32, 2, 3),
        **dict.fromkeys(SIZES, (np.int64, 2, 2)),
    }
    assert batch["captions"] == ["fake caption"] * 2
    assert batch["pooled"].tolist() == [[0, 1, 2]] * 2


def test_the_default_buckets():
    wide = [(1088, 960), (1152, 896), (1216, 832), (1344, 768), (1472, 704), (1600, 640), (1792, 576)]
    wide.append((2048, 512))
    assert AspectBuckets().sizes == [*(size[::-1] for size in reversed(wide)), (1024, 1024), *wide]
    assert all(0.96 <= width * height / 1024**2 <= 1 for width, height in wide)
    assert AspectBuckets(max_ratio=1.5).sizes[-1] == (1216, 832)


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_an_image_goes_to_the_bucket_of_the_nearest_ratio(width, height):
    def distance(size):
        return abs(math.log(size[0] / size[1] / (width / height)))

    buckets = AspectBuckets()
    assert distance(buckets.nearest(width, height)) == pytest.approx(min(map(distance, buckets.sizes)))


@pytest.mark.parametrize(
    ("size", "bucket"),
    [((90, 50), (40, 24)), ((50, 90), (24, 40)), ((21, 20), (32, 32)), ((500, 40), (64, 16))],
)
def test_buckets_resize_to_cover_then_crop_and_report_the_true_size(size, bucket):
    data, made = jpeg_bytes(*size), sdxl(aspect_buckets=SMALL_BUCKETS)
    assert made.bucket({"width": size[0], "height": size[1]}) == bucket
    batch = batch_of(made, [pair(data)] * 8)
    assert (batch["original_size_as_tuple"] == size[::-1]).all()
    assert (batch["target_size_as_tuple"] == bucket[::-1]).all()
    whole = plain.covering(plain.rgb(data), *bucket)
    for image, (top, left) in zip(plain.eight_bit(batch["images"]), batch[SIZES[2]], strict=True):
        np.testing.assert_array_equal(image, np.asarray(whole)[top:, left:][: bucket[1], : bucket[0]])
    assert len(np.unique(batch[SIZES[2]], axis=0)) > 1


def test_a_turned_photograph_is_bucketed_as_it_is_shown():
    exif = Image.Exif()
    exif[0x0112] = 6
    made = sdxl(aspect_buckets=SMALL_BUCKETS, exif_transpose=True)
    batch = batch_of(made, [pair(encoded(photo(90, 50), "JPEG", exif=exif))])
    assert made.bucket({"width": 90, "height": 50, "turned": True}) == (24, 40)
    assert batch["images"].shape == (1, 40, 24, 3)
    assert batch["original_size_as_tuple"].tolist() == [[90, 50]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"aspect_buckets": {}, "augmentations": {"resize_smallest_side": 8}}, "remove augmentations.resize"),
        ({"aspect_buckets": {"resolution": 1000}}, "must be a multiple of step"),
        ({"precached_text": True, "caption_dropout": 0.1}, "the text is precached"),
    ],
)
def test_config_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        sdxl(**keys)
