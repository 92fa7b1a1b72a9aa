"""Both fidelities on real photographs, against the original loaders' outputs and against Pillow."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms
from torchvision.transforms import functional as tv

from batchserver.imaging import Picture
from batchserver.imaging.decode import Decoding, EncodedImage
from support.image_files import DISPLAY_P3, RED_FOR_GREEN
from support.images import encoded, photo
from support.plain_pipelines import adm, rgb


def picture(data, exact):
    return Picture.encoded(EncodedImage(data, Decoding()), exact)


def assert_within_bounds(found, expected):
    """Half a level of mean error, no bias, and no shift."""
    expected = np.asarray(expected, np.float32)
    assert found.shape == expected.shape
    error = found - expected
    assert np.abs(error).mean() <= 0.5
    assert max(abs(error[:, :, channel].mean()) for channel in range(3)) <= 0.25
    # A shift by a small part of a pixel adds that part of the gradient.
    for slope in np.gradient(expected, axis=(0, 1)):
        assert abs((error * slope).sum() / (slope * slope).sum()) <= 0.02
    return error.mean()


@pytest.mark.parametrize("exact", [True, False])
def test_the_reference_outputs(shared, exact):
    reference = np.load(shared / "reference/image_operations.npz")
    check = np.testing.assert_array_equal if exact else assert_within_bounds
    for n, name in enumerate(reference["files"]):
        image = picture((shared / "images" / name).read_bytes(), exact)
        check(image.adm_cropped(128).pixels(), reference["adm_128"][n])
        centre = image.resized_shorter(128, "bicubic").centre_cropped(128, 128)
        check(centre.pixels(), reference["bicubic_centre_128"][n])
        check(image.resized_shorter(144, "lanczos").pixels(), reference[f"lanczos_144_{n}"])


@pytest.mark.parametrize(("filter", "side"), [("lanczos", 288), ("bicubic", 96)])
def test_every_real_image(shared, filter, side):
    biases = []
    for path in sorted((shared / "images").glob("*/*")):
        data = path.read_bytes()
        expected = tv.resize(rgb(data), side, tv.InterpolationMode(filter))
        assert np.array_equal(picture(data, True).resized_shorter(side, filter).pixels(), expected), path
        fast = picture(data, False).resized_shorter(side, filter).pixels()
        biases.append(assert_within_bounds(fast, expected))
    assert len(biases) == 300
    assert abs(np.mean(biases)) < 0.01


def test_the_adm_crop_of_real_images(shared):
    for path in sorted((shared / "images").glob("*/*"))[::4]:
        data = path.read_bytes()
        expected = adm(rgb(data), 128)
        assert np.array_equal(picture(data, True).adm_cropped(128).pixels(), expected), path
        assert_within_bounds(picture(data, False).adm_cropped(128).pixels(), expected)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
@pytest.mark.parametrize(
    "size", [(1001, 771), (1543, 1999), (3075, 3301)]
)  # 1/2, 1/4 and 1/8, with remainders
def test_large_jpegs_are_decoded_at_reduced_size_within_the_bounds(size, subsampling):
    large = Image.fromarray(photo(800, 700)).resize(size, Image.Resampling.BILINEAR)
    data = encoded(large, "JPEG", quality=90, subsampling=subsampling)
    expected = np.asarray(tv.resize(rgb(data), 96, tv.InterpolationMode.LANCZOS))
    fast = picture(data, False).resized_shorter(96, "lanczos").pixels()
    assert_within_bounds(fast, expected)
    assert (fast != expected).mean() > 0.02  # rounded weights alone change fewer


def test_fast_resizing_keeps_flat_areas_level():
    for level in (1, 127, 254, 255):
        flat = picture(encoded(np.full((333, 500, 3), level, np.uint8), "PNG"), exact=False)
        for side in (3, 77, 600):
            assert (flat.resized_shorter(side, "lanczos").pixels() == level).all()


@pytest.mark.parametrize(("profile", "factor"), [(DISPLAY_P3, 2), (RED_FOR_GREEN, 1)], ids=["P3", "far"])
def test_only_a_profile_near_srgb_is_converted_at_reduced_size(profile, factor):
    data = encoded(photo(1000, 800), "JPEG", quality=90, icc_profile=profile)
    in_srgb = ImageCms.profileToProfile(rgb(data), io.BytesIO(profile), ImageCms.createProfile("sRGB"))
    image = EncodedImage(data, Decoding(to_srgb=True))
    assert image.decode(2)[1] == factor
    fast = Picture.encoded(image, exact=False).resized_shorter(96, "lanczos").pixels()
    assert_within_bounds(fast, tv.resize(in_srgb, 96, tv.InterpolationMode.LANCZOS))
