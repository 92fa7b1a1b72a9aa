import io
import json

import numpy as np
import pytest
import torch

from batchserver.core.errors import BadRecord, ConfigError
from support import plain_pipelines as plain
from support.images import jpeg_bytes
from support.pipeline_checks import batch_of, layout, pipeline, record


def conditional(**keys):
    return pipeline("class_conditional", **{"fidelity": "exact", **keys})


def image(data, label=3):
    return record({"image": data, "cls": b"%d" % label}, "n01/a b.jpg", id=5, name="tench")


def latent(entries, **fields):
    file = io.BytesIO()
    torch.save(entries, file)
    return record({"latent": file.getvalue(), **fields}, "a.pt", id=0)


def items(*indices):
    return [record({}, str(index), index=index) for index in indices]


@pytest.mark.parametrize("size", [(200, 131), (33, 90), (64, 65), (20, 25)])
def test_images_get_the_adm_crop_and_half_are_flipped(size):
    data = jpeg_bytes(*size)
    images = batch_of(conditional(image_size=32), [image(data)] * 40)["images"]
    expected = plain.unit(plain.adm(plain.rgb(data), 32))
    flips = [[expected.tolist(), expected.flip(2).tolist()].index(one.tolist()) for one in images]
    assert 10 < sum(flips) < 30


@pytest.mark.parametrize("keys", [{"flip": False}, {"evaluation": True}])
@pytest.mark.parametrize(("fidelity", "bound"), [("exact", 0), ("fast", 0.5)])
def test_agrees_with_the_original_loader(shared, keys, fidelity, bound):
    reference = np.load(shared / "reference/image_operations.npz")
    records = [image((shared / "images" / name).read_bytes()) for name in reference["files"]]
    made = conditional(image_size=128, fidelity=fidelity, color_profile="ignore", **keys)
    images = batch_of(made, records)["images"]
    errors = np.abs(plain.eight_bit(images, 0).transpose(0, 2, 3, 1).astype(int) - reference["adm_128"])
    assert errors.mean(axis=(1, 2, 3)).max() <= bound


def test_the_batch():
    batch = batch_of(conditional(image_size=16), [image(jpeg_bytes(40, 30))])
    assert layout(batch) == {
        "images": (np.float32, 1, 3, 16, 16),
        "labels": (np.int64, 1),
        "negative_labels": (np.int64, 1),
        "ids": (int, 1),
        "paths": (str, 1),
        "name": (str, 1),
    }
    values = [batch[key][0] for key in ("labels", "negative_labels", "ids", "paths", "name")]
    assert values == [3, 1000, 5, "n01/a b.jpg", "tench"]


def test_the_negative_label_is_an_option():
    records = [image(jpeg_bytes(40, 30))]
    assert batch_of(conditional(negative_label=0), records)["negative_labels"].tolist() == [0]
    assert "negative_labels" not in batch_of(conditional(negative_label=None), records)


@pytest.mark.parametrize("y", [7, torch.tensor(7), torch.tensor([7]), np.int32(7), 7.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_latents_are_neither_flipped_nor_scaled_and_hold_their_label(y, dtype):
    x = torch.arange(24).reshape(2, 3, 4).to(dtype)
    batch = batch_of(conditional(), [latent({"x": x, "y": y})] * 6)
    assert layout(batch)["latents"] == (np.float32, 6, 2, 3, 4)
    assert batch["latents"].tolist() == [x.tolist()] * 6
    assert (batch["labels"].tolist(), batch["name"]) == ([7] * 6, ["7"] * 6)
    assert "images" not in batch


def test_a_latent_whose_label_differs_from_the_listed_one_is_bad():
    with pytest.raises(BadRecord, match="holds the label 7, but 2 is listed"):
        batch_of(conditional(), [latent({"x": torch.ones(2), "y": 7}, cls=b"2")])


def test_a_latent_without_y_takes_the_listed_label():
    assert batch_of(conditional(), [latent({"x": torch.ones(2)}, cls=b"2")])["labels"].tolist() == [2]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"x": torch.ones(2)}, "no label"),
        ({"y": 1}, "no 'x'"),
        ({"x": torch.ones(2), "y": torch.ones(2)}, "not one whole number"),
        (torch.ones(2), "holds a Tensor, not a dict"),
    ],
)
def test_bad_latents(entries, message):
    with pytest.raises(BadRecord, match=message):
        batch_of(conditional(), [latent(entries)])


def test_the_names_file_names_stored_labels_and_counts_by_its_content(tmp_path):
    for name, text in (("a", "7: 'cock',\n"), ("b", '  7: "cock"\r\n'), ("c", "7: 'hen',\n")):
        (tmp_path / name).write_text(text)
    a, b, c = (conditional(names_file=str(tmp_path / name)) for name in "abc")
    assert batch_of(a, [latent({"x": torch.ones(2), "y": 7})])["name"] == ["cock"]
    assert a.identity() == b.identity() != c.identity()
    with pytest.raises(ConfigError, match="no name for label 0"):
        conditional(test_mode=True, names_file=str(tmp_path / "a")).open()


def test_test_mode_gives_the_original_draws(shared):
    reference = json.loads((shared / "reference/values.json").read_text())["test_mode"]
    batch = batch_of(conditional(test_mode=True), items(*(entry["item"] for entry in reference)))
    assert batch["labels"].tolist() == [entry["label"] for entry in reference]
    expected = [entry["noise_first_3"] for entry in reference]
    # torch's vectorised logarithm and sine differ in the last bit from one kind of CPU to another.
    np.testing.assert_allclose(batch["noise"][:, 0, 0, :3], expected, atol=1e-6)


@pytest.mark.parametrize(("seed", "epoch"), [(0, 0), (9, 4)])
def test_test_mode_gives_torchs_draws_whatever_the_seed(seed, epoch):
    made = conditional(test_mode=True, test_label_repeat=3, latent_size=[2, 5, 4])
    batch = batch_of(made, items(*range(7)), seed, epoch)
    assert (made.length(), made.evaluation) == (50_000, True)
    assert batch.keys() == {"ids", "labels", "name", "noise", "negative_labels"}
    for i in range(7):
        label = torch.randint(0, 1000, (), generator=torch.Generator().manual_seed(i // 3)).item()
        noise = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(i + 1000))
        assert (batch["ids"][i], batch["labels"][i], batch["name"][i]) == (i, label, str(label))
        assert batch["noise"][i].tobytes() == noise.numpy().tobytes()
