"""The forms of a recipe's packs, against the files as Pillow reads them."""

import numpy as np
import pytest
import torch
from PIL import Image

from batchserver import LocalLoader
from batchserver.core.errors import ConfigError

SIZES = [(16, 16), (16, 32), (32, 16), (32, 48), (48, 48)]
COUNT = 30
BUDGET = 64
NORMALIZE = {"normalize": {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}}


def size_of(name):
    return SIZES[int(name) % len(SIZES)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        Image.fromarray(rng.integers(0, 256, (*size_of(number), 3), np.uint8)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"caption {number}")
    return folder


def config(root, steps=(), entries=None, image=None, pipeline=None, **packing):
    batch = {
        "pixels": {"image": "image", "steps": ["fill_bucket", *steps], **(image or {})},
        "captions": {"text": "txt"},
        **(entries or {}),
    }
    buckets = {"max_pixels": 4096, "step": 8, "upscale": False}
    dataset = {
        "source": {"type": "folder", "root": str(root)},
        "pipeline": {"type": "recipe", "buckets": buckets, "batch": batch, **(pipeline or {})},
        "packing": {"tokens": BUDGET, "patch_size": 8, **packing},
    }
    return {"datasets": {"train": dataset}}


def epoch_of(config):
    with LocalLoader(config, batch_size=1) as loader:
        packs = [(loader.last_batch.names, batch) for batch in loader]
    assert sorted(int(name) for names, _ in packs for name in names) == list(range(COUNT))
    return packs


def stored(root, name):
    """float32 `[3, H, W]` in [0, 1]."""
    return torch.from_numpy(np.array(Image.open(root / f"{name}.png"))).permute(2, 0, 1) / 255


def normalized(image):
    return (image - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / torch.tensor([0.2, 0.3, 0.4])[
        :, None, None
    ]


def test_each_bucket_has_its_own_batch_size(root):
    shapes = []
    for names, batch in epoch_of(config(root)):
        assert torch.equal(batch["pixels"], torch.stack([stored(root, name) for name in names]))
        shapes.append(tuple(batch["pixels"].shape))
    # Six records each of 4, 8, 8, 24 and 36 tokens.
    expected = [(6, 3, 16, 16), (6, 3, 16, 32), (6, 3, 32, 16), *[(2, 3, 32, 48)] * 3, *[(1, 3, 48, 48)] * 6]
    assert sorted(shapes) == sorted(expected)


def test_a_mixed_pack_lists_what_depends_on_the_bucket_and_stacks_the_rest(root):
    entries = {
        "mask": {"image": "image", "follows": "pixels", "channels": 1, "dtype": "uint8"},
        "small": {"image": "image", "steps": [{"resize": [4, 4]}]},
        "sizes": {"target_size": "pixels"},
    }
    packs = epoch_of(config(root, [NORMALIZE], entries, mix_shapes=True))
    assert len(packs) == 8  # 480 tokens
    for names, batch in packs:
        assert list(batch) == ["pixels", "captions", "mask", "small", "sizes"]
        assert isinstance(batch["pixels"], list)
        for image, name in zip(batch["pixels"], names, strict=True):
            torch.testing.assert_close(image, normalized(stored(root, name)))
        assert [mask.shape for mask in batch["mask"]] == [(1, *size_of(name)) for name in names]
        assert batch["small"].shape == (len(names), 3, 4, 4)
        assert batch["sizes"].tolist() == [list(size_of(name)) for name in names]
        assert batch["captions"] == [f"caption {name}" for name in names]


@pytest.mark.parametrize("on_floats", [[], [{"random_erasing": {"p": 0}}]])
def test_a_patchified_pack_is_one_sequence(root, on_floats):
    for names, batch in epoch_of(config(root, [NORMALIZE, *on_floats, {"patchify": 8}], mix_shapes=True)):
        ends = batch["cu_seqlens"]
        assert ends.dtype == torch.int32
        assert ends[0] == 0 and ends[-1] == len(batch["pixels"]) <= BUDGET
        assert batch["max_seqlen"] == max(ends.diff())
        assert batch["grids"].tolist() == [[1, size_of(n)[0] // 8, size_of(n)[1] // 8] for n in names]
        for name, tokens in zip(names, batch["pixels"].split(ends.diff().tolist()), strict=True):
            patches = normalized(stored(root, name)).unfold(1, 8, 8).unfold(2, 8, 8)
            torch.testing.assert_close(tokens, patches.permute(1, 2, 3, 4, 0).reshape(-1, 192))


def test_the_samples_of_a_pack_flip_apart(root):
    def flips(names, batch):
        return {torch.equal(image, stored(root, n)) for n, image in zip(names, batch["pixels"], strict=True)}

    assert {True, False} in [flips(*pack) for pack in epoch_of(config(root, ["random_horizontal_flip"]))]


def test_a_crop_after_the_bucket_is_what_costs(root):
    packs = epoch_of(config(root, [{"center_crop": 16}], mix_shapes=True))
    assert sorted(batch["pixels"].shape for _, batch in packs) == [(14, 3, 16, 16), (16, 3, 16, 16)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokens": 30}, r"bucket 48x48 \(6 records, such as \d+\): a sample has 36 tokens.*may have 30"),
        ({"patch_size": 32}, "bucket 16x16 .*patches of 32 do not tile 16 x 16"),
        ({"patch_size": None}, "datasets.train.packing: give packing.patch_size"),
        ({"steps": [{"patchify": 4}], "mix_shapes": True}, "patches of 4, but patch_size is 8"),
        ({"steps": [{"patchify": 8}], "image": {"views": 2}, "mix_shapes": True}, "no axis for `views`"),
        (
            {"steps": [{"patchify": 8}], "entries": {"grids": {"text": "txt"}}, "mix_shapes": True},
            "'grids' of its own",
        ),
        (
            {
                "entries": {"labels": {"integer": "cls"}},
                "pipeline": {"batch_steps": [{"mix_up": {"num_classes": 2}}]},
                "mix_shapes": True,
            },
            "batch_steps need samples of one shape",
        ),
        (
            {"image": {"steps": [{"center_crop": 8}]}, "pipeline": {"buckets": None}},
            "give the recipe `buckets`",
        ),
    ],
)
def test_refused_at_startup(root, keys, message):
    with pytest.raises(ConfigError, match=message):
        len(LocalLoader(config(root, **keys), batch_size=1))
