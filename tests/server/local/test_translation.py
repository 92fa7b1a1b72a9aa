"""A `DataLoader` on the fast path gives torchvision's batches, and anything else falls back."""

import copy
import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

from batchserver import LocalLoader
from batchserver.local.translation.transforms import image_entry
from support.image_files import DISPLAY_P3, exif, png_16_bit_rgb
from support.images import photo, write_image_folder

pytestmark = [pytest.mark.usefixtures("seeded_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = write_image_folder(tmp_path_factory.mktemp("images"), ["b", "a"], 1, (60, 45))
    Image.fromarray(photo(37, 52, 5)).save(root / "a/tall.png")
    return ImageFolder(root)


def is_fast(loader):
    return "runs on the fast path" in repr(loader)


def assert_equal_batches(loader, data_loader, scale=1):
    for ours, theirs in zip(loader, data_loader, strict=True):
        assert type(ours) is type(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert (type(one), one.dtype, one.shape) == (type(other), other.dtype, other.shape)
        assert torch.equal(ours[1], theirs[1])
        levels = (ours[0].double() - theirs[0].double()).abs() * scale
        assert levels.flatten(1).mean(1).max() <= 0.5


def certain_transforms(module):
    """Transforms whose arguments leave no choice, so that both sides make the same draws."""
    sides = st.integers(20, 70)
    sizes = sides | st.tuples(sides, sides)
    fills = st.sampled_from([0, 0, 90, (10, 200, 30)])
    modes = st.sampled_from(["constant", "constant", "edge", "reflect", "symmetric"])
    filters = st.sampled_from([*InterpolationMode, Image.BICUBIC])
    warps = st.sampled_from([InterpolationMode.NEAREST, InterpolationMode.BILINEAR])
    paddings = st.sampled_from([3, (2, 5), (1, 2, 3, 4)])
    chances = st.sampled_from([0, 1])

    def exactly(least, most):
        return st.floats(least, most).map(lambda value: (round(value, 2),) * 2)

    single = st.one_of(
        st.builds(module.Resize, sizes, filters, antialias=st.booleans()),
        st.builds(module.Resize, st.integers(20, 30), max_size=st.just(33)),
        st.builds(module.CenterCrop, sizes),
        st.builds(module.Pad, paddings, fills, modes),
        # No crop of this shape fits, so torchvision takes the centre.
        st.builds(module.RandomResizedCrop, sizes, st.just((1, 1)), st.just((9, 9)), filters),
        st.just(module.Compose([module.Resize((20, 22)), module.RandomCrop((26, 26), (1, 2, 3, 4))])),
        st.builds(module.RandomHorizontalFlip, chances),
        st.builds(module.RandomVerticalFlip, chances),
        st.builds(module.RandomGrayscale, chances),
        st.builds(module.Grayscale, st.just(3)),
        st.builds(module.RandomSolarize, st.sampled_from([1, 128]), chances),
        st.builds(module.GaussianBlur, st.sampled_from([3, (3, 7)]), st.sampled_from([0.6, 2.0])),
        st.builds(module.ColorJitter, brightness=exactly(0.3, 2)),
        st.builds(module.ColorJitter, contrast=exactly(0.3, 2)),
        st.builds(module.ColorJitter, saturation=exactly(0.3, 2)),
        st.builds(module.ColorJitter, hue=exactly(-0.5, 0.5)),
        st.builds(module.RandomRotation, exactly(-90, 90), warps, st.booleans(), fill=fills),
        st.builds(
            module.RandomAffine,
            exactly(-90, 90),
            scale=exactly(0.5, 2),
            shear=exactly(-20, 20),
            interpolation=warps,
            fill=fills,
            center=st.sampled_from([None, (5, 9)]),
        ),
        st.builds(module.RandAugment, st.just(0)),
        *([st.builds(v2.JPEG, st.integers(30, 95))] if module is v2 else []),
    )
    return single | st.builds(module.RandomApply, st.lists(single, min_size=1, max_size=2), chances)


@st.composite
def composes(draw):
    module = draw(st.sampled_from([v1, v2]))
    to_floats = [
        [module.ToTensor()],
        [module.PILToTensor(), module.ConvertImageDtype(torch.float32)],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()],
    ]
    conversions = draw(st.sampled_from(to_floats))
    if draw(st.booleans()):
        conversions = [*conversions, module.Normalize(MEAN, STD)]
    conversions = conversions[: draw(st.integers(1, 4))]
    transforms = draw(st.lists(certain_transforms(module), max_size=4))
    # The last transforms work on a tensor, at any stage of the conversion.
    on_pillow = len(transforms) - draw(st.sampled_from([0, 0, 1, 2]))
    stage = draw(st.integers(1, len(conversions)))
    chain = [*transforms[: max(on_pillow, 0)], *conversions[:stage], *transforms[max(on_pillow, 0) :]]
    return module.Compose([*chain, module.CenterCrop(24), *conversions[stage:]])


def test_any_compose_equals_torchvision_or_falls_back(folder, truncating_pillow):
    outcomes = []

    @settings(max_examples=50)
    @given(composes())
    def check(transform):
        dataset = copy.copy(folder)
        dataset.transform = transform
        data_loader = DataLoader(dataset, batch_size=3)
        try:
            images, _ = expected = next(iter(data_loader))
        except (TypeError, ValueError, RuntimeError, NotImplementedError):
            return  # torchvision cannot run it either.
        # With `exact`, a later step such as solarize cannot magnify a difference in rounding.
        is_fast_path = is_fast(LocalLoader(data_loader))
        overrides = ["datasets.train.pipeline.fidelity=exact"] if is_fast_path else []
        outcomes.append(is_fast_path)
        scale = 1 if images.dtype is torch.uint8 else 255 * (min(STD) if images.min() < 0 else 1)
        with LocalLoader(data_loader, overrides=overrides) as loader:
            assert_equal_batches(loader, [expected], scale)

    check()
    assert 0.4 < np.mean(outcomes) < 0.95


@pytest.mark.parametrize("module", [v1, v2])
def test_random_transforms_keep_their_arguments(module):
    transform = module.Compose(
        [
            module.RandomResizedCrop(32, (0.2, 0.9), (0.5, 2), InterpolationMode.BICUBIC),
            module.RandomCrop(30, padding=(1, 2, 3, 4), fill=7, pad_if_needed=True),
            module.RandomApply([module.RandomHorizontalFlip(0.5)], p=0.4),
            module.RandAugment(3, 5),
            module.TrivialAugmentWide(11),
            module.AutoAugment(v1.AutoAugmentPolicy.SVHN),
            module.ToTensor(),
            module.RandomErasing(0.1, value="random"),
        ]
    )
    crop, padded, flip, rand, trivial, auto, normalize, erasing = image_entry(transform)["steps"]
    assert crop["random_resized_crop"] == {
        "size": [32, 32],
        "scale": [0.2, 0.9],
        "ratio": [0.5, 2],
        "interpolation": "bicubic",
    }
    assert padded["random_crop"].items() >= {"fill": 7, "pad_if_needed": True}.items()
    assert padded["random_crop"]["padding"] == [1, 2, 3, 4]
    assert flip == {"random_horizontal_flip": {"p": 0.2}}
    assert rand["rand_augment"].items() >= {"num_ops": 3, "magnitude": 5}.items()
    assert trivial["trivial_augment_wide"]["num_magnitude_bins"] == 11
    assert auto["auto_augment"]["policy"] == "svhn"
    assert normalize == {"normalize": {"mean": 0, "std": 1}}
    assert erasing["random_erasing"].items() >= {"p": 0.1, "value": "random"}.items()


def test_unusual_files_and_folders_give_pillows_pixels_and_torchvisions_labels(tmp_path, caplog):
    root = write_image_folder(tmp_path / "${HOME}", ["10", "9", "no", "é"], 1)
    pixels = photo(50, 40)
    Image.fromarray(pixels).save(root / "9/turned.JPG", exif=exif(6))
    Image.fromarray(pixels).save(root / "9/profile.jpeg", icc_profile=DISPLAY_P3)
    Image.fromarray(np.dstack([pixels, pixels[..., 0]])).save(root / "9/alpha.png")
    Image.fromarray(pixels).convert("CMYK").save(root / "9/inks.jpg")
    Image.fromarray(pixels).convert("P").save(root / "9/palette.png", transparency=3)
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 2).save(root / "no/deep_grey.png")
    Image.fromarray(pixels[..., 0].astype(np.float32) * 1.5).save(root / "no/floats.tif")
    (root / "no/deep_colour.png").write_bytes(png_16_bit_rgb(pixels.astype(np.uint16) * 200))
    Image.fromarray(pixels).save(root / "no/skipped.gif")
    Image.fromarray(pixels).save(root / "in_no_class.jpg")
    write_image_folder(root / "10", ["nested"], 2)
    transform = v1.Compose([v1.Resize(32), v1.CenterCrop(30), v1.ToTensor()])
    data_loader = DataLoader(ImageFolder(root, transform), batch_size=5)
    with caplog.at_level(logging.INFO, "batchclient"), LocalLoader(data_loader) as loader:
        assert is_fast(loader), repr(loader)
        assert_equal_batches(loader, data_loader, 255)
    assert caplog.messages == ["the DataLoader runs on the fast path, as a recipe"]


def test_a_file_that_was_edited_in_place_is_served(tmp_path):
    root = write_image_folder(tmp_path, 1, 2)
    data_loader = DataLoader(ImageFolder(root, v1.Compose([v1.CenterCrop(30), v1.ToTensor()])), batch_size=2)
    list(LocalLoader(data_loader))
    Image.fromarray(photo(70, 50, 9)).save(root / "class_000/0001.jpg")
    assert_equal_batches(LocalLoader(data_loader), data_loader, 255)


class Mirror(v1.CenterCrop):
    def forward(self, image):
        return super().forward(image).transpose(Image.FLIP_LEFT_RIGHT)


class Relabelled(ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], 7


def with_hook(transform):
    transform.register_forward_hook(lambda module, inputs, image: image.rotate(90))
    return transform


def change(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


def before_tensor(transform):
    return v1.Compose([transform, v1.CenterCrop(20), v1.ToTensor()])


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (lambda it: change(it, transform=before_tensor(Mirror(30))), "Mirror is a subclass"),
        (lambda it: change(it, transform=before_tensor(lambda image: image.rotate(9))), "<lambda>"),
        (lambda it: change(it, transform=before_tensor(v1.Lambda(lambda image: image))), "Lambda"),
        (lambda it: change(it, transform=before_tensor(with_hook(v1.Resize(30)))), "Resize was changed"),
        (lambda it: change(it, transform=before_tensor(v1.Grayscale())), "one channel"),
        (lambda it: change(it, samples=it.samples[1:]), "it has 2, and we find 3"),
        (lambda it: change(it, samples=it.samples[::-1]), "sample 0 is"),
        (lambda it: change(it, samples=[(path, 1 - label) for path, label in it.samples]), "sample 0 is"),
        (lambda it: change(it, loader=lambda path: Image.open(path).convert("L")), "`loader`"),
        (lambda it: change(it, target_transform=float), "`target_transform`"),
        (lambda it: Relabelled(it.root, it.transform), "Relabelled, not exactly ImageFolder"),
        (lambda it: Subset(it, [2, 0]), "Subset"),
    ],
)
def test_what_we_cannot_vouch_for_falls_back_with_the_reason(folder, changed, reason):
    dataset = changed(change(copy.copy(folder), transform=before_tensor(v1.Resize(30))))
    data_loader = DataLoader(dataset, batch_size=2)
    with LocalLoader(data_loader) as loader:
        assert not is_fast(loader) and reason in repr(loader)
        assert_equal_batches(loader, data_loader, scale=1e9)


def test_the_data_loaders_own_functions_and_pillows_settings_count(folder, monkeypatch):
    dataset = change(copy.copy(folder), transform=before_tensor(v1.Resize(30)))

    def seed_worker(worker_id):
        np.random.seed(torch.initial_seed() % 2**32)

    def described(**keywords):
        return repr(LocalLoader(DataLoader(dataset, **keywords)))

    assert "runs on the fast path" in described(worker_init_fn=seed_worker)
    assert "worker_init_fn" in described(worker_init_fn=lambda _: dataset.samples.clear())
    assert "collate_fn" in described(collate_fn=lambda batch: default_collate(batch[::-1]))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert "LOAD_TRUNCATED_IMAGES" in described()
