import numpy as np
import pytest
from PIL import Image, ImageOps

from batchserver.imaging.orientation import oriented


def pillows(plane, orientation):
    image = Image.fromarray(np.ascontiguousarray(plane))
    image.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.uint8, 3), (np.uint8, 1), (np.int32, 3), (np.float32, 1)]
)
def test_any_view_is_oriented_as_by_pillow(orientation, dtype, channels):
    whole = np.random.default_rng(0).integers(0, 256, (70, 101, channels)).astype(dtype)
    for image in (whole, whole[3:35, 5:69], whole[:1, :1], whole[-1:], whole[:, -1:], whole[..., ::-1]):
        expected = np.stack([pillows(plane, orientation) for plane in np.moveaxis(image, -1, 0)], -1)
        result = oriented(image, orientation)
        assert np.array_equal(result, expected)
        assert result.dtype == dtype and result.flags.c_contiguous
