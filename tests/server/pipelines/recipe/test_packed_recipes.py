"""The forms of a recipe's packs, against the files as Pillow reads them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from batchproto import batch_pb2 as pb
from batchproto.stream.addresses import step_address
from batchserver import LocalLoader
from batchserver.cli.options import open_catalog
from batchserver.config.files import load_config
from batchserver.core.errors import ConfigError
from batchserver.status.sheets import SHEET_ENCODINGS, cells_of
from support.images import write_image_folder
from support.videos import numbers, write_video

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
    assert sorted(batch["pixels"].shape for _, batch in packs) == [(15, 3, 16, 16)] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokens": 30}, r"bucket 48x48 \(with \d+ and 5 more\): a sample has 36 tokens.*may have 30"),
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


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("steps", [[NORMALIZE], [NORMALIZE, {"patchify": 8}]], ids=["lists", "sequence"])
def test_a_contact_sheet_shows_each_sample_of_a_mixed_pack(root, steps, as_tuple):
    for cell in first_sheet(config(root, steps, pipeline={"as_tuple": as_tuple}, mix_shapes=True)):
        ((_, picture),) = cell.pictures
        with Image.open(root / f"{cell.name}.png") as image:
            assert np.array_equal(picture, image.resize(picture.size, Image.Resampling.NEAREST))
        assert cell.caption == f"caption {cell.name}"
        assert not [line for line in cell.details if line.startswith(("pixels", "batch"))]


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("views", [None, 2])
def test_a_contact_sheet_lists_by_name_only_what_it_does_not_draw(root, tmp_path, as_tuple, views):
    root = shutil.copytree(root, tmp_path / "labelled")
    min(root.glob("*.png")).with_suffix(".cls").write_text("7")
    entries = {"labels": {"integer": "cls", "default": 7}}
    keys = config(root, entries=entries, image={"views": views}, pipeline={"as_tuple": as_tuple}, tokens=640)
    assert {tuple(cell.details) for cell in first_sheet(keys)} == {("labels: 7",)}


def first_sheet(config):
    dataset = open_catalog(load_config(config), ["train"]).find("train")
    description = dataset.describe(pb.DescribeRequest(batch_size=1, world_size=1))
    built = dataset.build(dataset.fetch(step_address(description, 0)))
    buffers = built.encode(pb.BatchRequest(encodings=SHEET_ENCODINGS))
    cells = cells_of(built.header, buffers, dataset.config.pipeline)
    assert len(cells) > 1
    return cells


def test_the_native_resolution_preset(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", str(write_image_folder(tmp_path / "classes", 2, 2, size=(100, 70))))
    with LocalLoader("native_resolution", batch_size=1) as loader:
        (batch,) = loader
    assert batch["patches"].shape == (4 * 24, 768)
    assert batch["grids"].tolist() == [[1, 4, 6]] * 4
    assert sorted(batch["labels"].tolist()) == [0, 0, 1, 1]


CLIP_LENGTHS = {"long": 9, "short": 5, "still": 1}


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    write_video(folder / "long.mp4", frames=10)
    write_video(folder / "short.mp4", frames=6)
    Image.new("RGB", (64, 48)).save(folder / "still.png")
    return folder


def clips_config(footage, steps=(), has_buckets=True, **packing):
    first_step = "fill_bucket" if has_buckets else {"resize": [48, 64]}
    clips = {
        "video": ["video", "image"],
        "frames": [1, 5, 9],
        "dtype": "uint8",
        "steps": [first_step, *steps],
    }
    buckets = {"sizes": [[48, 64]]} if has_buckets else None
    dataset = {
        "source": {"type": "folder", "root": str(footage)},
        "pipeline": {"type": "recipe", "buckets": buckets, "batch": {"clips": clips}},
        "packing": {"tokens": 72, "patch_size": 16, "frames_per_token": 4, "mix_shapes": True, **packing},
    }
    return {"datasets": {"train": dataset}}


@pytest.mark.parametrize("has_buckets", [False, True])
def test_images_and_clips_share_a_pack(footage, has_buckets):
    """They have 36, 24 and 12 tokens."""
    lists = LocalLoader(clips_config(footage, has_buckets=has_buckets), batch_size=1)
    (listed,) = lists
    patchified = clips_config(footage, [{"patchify": {"size": 16, "frames": 4}}], has_buckets)
    (batch,) = LocalLoader(patchified, batch_size=1)
    assert batch["grids"].tolist() == [[3, 3, 4], [2, 3, 4], [1, 3, 4]]
    assert batch["cu_seqlens"].tolist() == [0, 36, 60, 72]
    sequences = batch["clips"].split([36, 24, 12])
    for name, clip, tokens in zip(lists.last_batch.names, listed["clips"], sequences, strict=True):
        assert numbers(clip.permute(1, 2, 3, 0).numpy()) == list(range(CLIP_LENGTHS[name]))
        filled = torch.cat([clip[:, :1]] * 3 + [clip], dim=1)
        patches = filled.unfold(1, 4, 4).unfold(2, 16, 16).unfold(3, 16, 16)
        assert torch.equal(tokens, patches.permute(1, 2, 3, 4, 5, 6, 0).flatten(3).flatten(0, 2))
    assert [len(cell.pictures) for cell in first_sheet(patchified)] == [4, 4, 1]
    assert [cell.details for cell in first_sheet(clips_config(footage, has_buckets=has_buckets))] == [[]] * 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frames_per_token": 8}, "bucket 5x48x64 .*5 frames are not one more than a multiple.*take 1 or 9"),
        ({"tokens": 30}, r"bucket 9x48x64 \(with long\): a sample has 36 tokens"),
        ({"steps": [{"patchify": 16}]}, "write `patchify: {size: 16, frames: 4}`"),
    ],
)
def test_clips_refused_at_startup(footage, keys, message):
    with pytest.raises(ConfigError, match=message):
        len(LocalLoader(clips_config(footage, **keys), batch_size=1))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"follows": "clips"}, r"bucket 5x48x64 .*a sample has 96 tokens"),
        ({"frames": 1}, "has frames of its own, but a pack counts those of clips"),
    ],
)
def test_no_sequence_can_pass_the_budget(footage, entry, message):
    config = clips_config(footage)
    steps = [{"resize": [96, 128]}, {"patchify": {"size": 16, "frames": 4}}]
    batch = config["datasets"]["train"]["pipeline"]["batch"]
    batch["larger"] = {"video": ["video", "image"], "steps": steps, **entry}
    with pytest.raises(ConfigError, match=message):
        len(LocalLoader(config, batch_size=1))
