"""Each pipeline through a real server of two workers and a real client."""

from collections import Counter

import numpy as np
import pytest
import torch
from torchvision.transforms import functional as F

from batchclient import LoaderError, RemoteLoader
from batchserver import LocalLoader
from support import plain_pipelines as plain
from support import user_code
from support.pipeline_checks import find_crop, same
from support.pipeline_data import SAMPLES, SIZES, write_layouts
from support.servers import running_server
from support.tiny_models import write_text_encoder, write_tokenizer, write_vae

CODE = "support.user_code"
SQUARE = {"resize_smallest_side": 32, "center_crop_h_w": "32, 32"}
BUCKETS = dict(zip(SIZES, [(40, 24), (24, 40), (32, 32), (40, 24)], strict=True))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_vae(root / "vae")
    write_text_encoder(root / "text_encoder")
    write_tokenizer(root / "tokenizer")
    write_tokenizer(root / "tokenizer_2", max_length=5)
    return root


@pytest.fixture(scope="module")
def config(root):
    paths = write_layouts(root)
    shards = {"type": "webdataset", "shards": paths["TRAIN_SHARDS"]}
    listed = {"root": paths["DATA_ROOT"], "list_file": paths["LIST_FILE"], "names_file": paths["NAMES_FILE"]}

    def dataset(type, source=shards, **keys):
        return {"source": source, "pipeline": {"type": type, **keys}}

    def exact(type, source=shards, **keys):
        return dataset(type, source, fidelity="exact", **keys)

    def adapter(factory, **keys):
        return dataset("torch_dataset", None, factory=f"{CODE}:{factory}", **keys)

    buckets = exact("sdxl", aspect_buckets={"resolution": 32, "step": 8, "max_ratio": 2})
    folder = {"kwargs": {"root": paths["IMAGENET_ROOT"]}}
    datasets = {
        "text_image": exact(
            "text_image",
            augmentations=SQUARE,
            filterings={"resolution": {"value": 64}},
            caption_dropout=0.3,
            tokenizers={name: str(root / name) for name in ("tokenizer", "tokenizer_2")},
        ),
        "sdxl": exact("sdxl", augmentations={"resize_smallest_side": 32}),
        "aspect_buckets": buckets,
        "aspect_blocks": {**buckets, "order": {"type": "block", "run": 4}},
        "precached": dataset("precached", first_stage_key="moments", cond_stage_key="encoded"),
        "synthetic": dataset("synthetic", None, synthetic_data_length=12, center_crop_h_w="16, 24"),
        "bucketed_captions": exact(
            "bucketed_captions",
            {"type": "caption_folder", "root": paths["IMAGE_ROOT"]},
            width=128,
            height=128,
            template_file=paths["TEMPLATE_FILE"],
            vae=str(root / "vae"),
            text_encoder={"path": str(root), "subfolder": "text_encoder"},
            include_cond=True,
            latent_sampling_method="deterministic",
            encoding_cache_dir=str(root / "encodings"),
        ),
        "class_conditional": exact("class_conditional", {"type": "datalist", **listed}, image_size=24),
        "test_mode": dataset("class_conditional", None, test_mode=True, num_test_images=10),
        "tokenizer_images": exact(
            "tokenizer_images", resize_shorter_edge=32, crop_size=24, token_budget="piecewise"
        ),
        "token_shards": dataset("pretokenized"),
        "token_lines": dataset("pretokenized", {"type": "jsonl", "path": paths["TOKENS_FILE"]}),
        "mapped": dataset("text_image", augmentations=SQUARE, map=f"{CODE}:recaption"),
        "own": exact(f"{CODE}:Thumbnails"),
        "mixup": adapter("jittered_folder", collate_fn=f"{CODE}:mixup", **folder),
        "structured": adapter("Noisy", collate_fn=f"{CODE}:structured"),
        "failing": adapter("Noisy", kwargs={"fail_at": 7}),
        "unsendable": adapter("Noisy", collate_fn=f"{CODE}:with_paths"),
    }
    return {"datasets": datasets}


@pytest.fixture(scope="module")
def remote(config, root):
    with running_server(config, root, workers=2) as server:
        yield lambda dataset, **keys: RemoteLoader(server.address, dataset=dataset, batch_size=4, **keys)


@pytest.fixture
def rows(remote):
    def each_row(dataset):
        """`(batch, row, key, stored sample)` for each sample of an epoch."""
        with remote(dataset) as loader:
            found = [
                (batch, row, key, SAMPLES[key])
                for batch in loader
                for row, key in enumerate(name.removesuffix(".jpg")[-4:] for name in loader.last_batch.names)
            ]
        assert len(found) >= 36
        return found

    return each_row


def test_text_image(rows, root):
    found = rows("text_image")
    assert sorted(key for _, _, key, _ in found) == [key for key in SAMPLES if int(key) % 4 != 3]
    for batch, row, _, sample in found:
        expected = plain.signed(plain.centre(plain.rgb(sample.jpeg), 32, 32)).permute(1, 2, 0)
        assert same(batch["images"][row], expected)
        assert batch["captions"][row] in (sample.caption, "")
    assert 3 < sum(batch["captions"][row] == "" for batch, row, _, _ in found) < 20
    for name in ("tokenizer", "tokenizer_2"):
        assert same(batch[name].input_ids, plain.tokens(root / name, batch["captions"]).input_ids)


def test_sdxl(rows):
    for batch, row, _, sample in rows("sdxl"):
        whole = plain.resized(plain.rgb(sample.jpeg), 32)
        crop = F.crop(whole, *batch["crop_coords_top_left"][row].tolist(), 32, 32)
        assert same(batch["images"][row], plain.signed(crop).permute(1, 2, 0))
        assert same(batch["original_size_as_tuple"][row], torch.tensor(plain.rgb(sample.jpeg).size[::-1]))


@pytest.mark.parametrize("dataset", ["aspect_buckets", "aspect_blocks"])
def test_aspect_buckets(rows, dataset):
    found = rows(dataset)
    assert sorted(key for _, _, key, _ in found) == list(SAMPLES)
    for batch, row, _, sample in found:
        image = plain.rgb(sample.jpeg)
        width, height = BUCKETS[image.size]
        whole = plain.covering(image, width, height)
        crop = F.crop(whole, *batch["crop_coords_top_left"][row].tolist(), height, width)
        assert same(batch["images"][row], plain.signed(crop).permute(1, 2, 0))
        assert batch["original_size_as_tuple"][row].tolist() == [image.height, image.width]
        assert batch["target_size_as_tuple"][row].tolist() == [height, width]


def test_the_block_order_keeps_a_buckets_neighbours_together(rows):
    def share_of_neighbours(dataset):
        keys = np.array([int(key) for _, _, key, _ in rows(dataset)]).reshape(-1, 4)
        return np.isin(np.diff(keys), (1, 3, 4)).mean()

    assert share_of_neighbours("aspect_blocks") > 0.9 > 0.4 > share_of_neighbours("aspect_buckets")


def test_precached(rows):
    for batch, row, _, sample in rows("precached"):
        assert same(batch["moments"][row], torch.from_numpy(sample.tokens).half().reshape(1, 2, 3))
        assert same(batch["encoded"][row], -torch.from_numpy(sample.tokens).float())


def test_synthetic(remote):
    with remote("synthetic") as loader:
        batches = list(loader)
    images = torch.cat([batch["images"] for batch in batches])
    assert sorted(int(text.split()[-1]) for b in batches for text in b["captions"]) == list(range(12))
    assert images.shape == (12, 16, 24, 3)
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=0.03)


def test_bucketed_captions(rows, root):
    found = rows("bucketed_captions")
    shapes = Counter(tuple(batch.latent_sample.shape) for batch, *_ in found)
    assert shapes == {(4, 4, 16, 16): 36, (4, 4, 8, 16): 12}
    for batch, row, key, sample in found[::11]:
        posterior, scale = plain.posterior(root / "vae", plain.fitted(plain.rgb(sample.jpeg), 128, 128))
        prompt = f"{sample.caption}, by *"
        embedding = plain.clip_embedding(root / "text_encoder", root / "tokenizer", prompt)
        assert (batch.cond_text[row], batch["filename"][row]) == (prompt, f"{key}.jpg")
        torch.testing.assert_close(batch.latent_sample[row], scale * posterior.mean[0])
        torch.testing.assert_close(batch.cond[row], embedding)
    assert len(list(root.glob("encodings/*/*"))) == 2 * len(SAMPLES)


def test_class_conditional(rows):
    for batch, row, key, sample in rows("class_conditional"):
        expected = plain.unit(plain.adm(plain.rgb(sample.jpeg), 24))
        assert same(batch["images"][row], expected) or same(batch["images"][row], expected.flip(2))
        values = [batch[name][row] for name in ("labels", "ids", "paths", "name")]
        assert values == [sample.label, int(key), f"{key}.jpg", f"class {sample.label}"]


def test_test_mode_is_in_order_and_keeps_its_tail(remote):
    with remote("test_mode", seed=5) as loader:
        batches = list(loader)
    noise = [torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(i + 1000)) for i in range(10)]
    assert [batch["ids"] for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert same(torch.cat([batch["noise"] for batch in batches]), torch.stack(noise))


def test_tokenizer_images(rows):
    for batch, row, key, sample in rows("tokenizer_images"):
        image = plain.rgb(sample.jpeg)
        variance = plain.laplacian_variance(image)
        assert find_crop(plain.eight_bit(batch["image"][row].permute(1, 2, 0), 0), plain.resized(image, 32))
        assert (batch["__key__"][row], batch["class_id"][row]) == (key, sample.label)
        assert batch["laplacian_var"][row].item() == pytest.approx(variance)
        assert batch["attention_mask"][row].sum() == round(32 + 96 * variance / 2734) + 1


def test_pretokenized_shards(rows):
    for batch, row, key, sample in rows("token_shards"):
        assert same(batch["tokens"][row], torch.from_numpy(sample.tokens).half())
        assert (batch["text"][row], batch["__key__"][row]) == (sample.caption, key)


def test_pretokenized_lines(remote):
    with remote("token_lines") as loader:
        found = [(int(label), row.tolist()) for batch in loader for label, row in zip(*batch, strict=True)]
    stored = [(sample.label, sample.tokens.tolist()) for sample in SAMPLES.values()]
    assert found != stored
    assert sorted(found) == sorted(stored)


def test_a_users_pipeline(rows):
    for batch, row, _, sample in rows("own"):
        assert same(batch["image"][row], torch.tensor(np.asarray(plain.rgb(sample.jpeg).resize((16, 16)))))


def test_image_folder_with_jitter_and_mixup_is_served_unchanged(remote):
    with remote("mixup") as loader:
        for images, targets in loader:
            labels = torch.nn.functional.one_hot(
                torch.tensor([int(n) // 8 for n in loader.last_batch.names]), 4
            )
            assert (images.dtype, images.shape) == (torch.float32, (4, 3, 24, 24))
            assert images.min() >= 0 and images.max() <= 1.0001
            assert torch.equal(targets > 0, labels + labels.roll(1, 0) > 0)
            torch.testing.assert_close(targets.sum(1), torch.ones(4))


def test_dataclasses_named_tuples_and_tokenizer_outputs_arrive_usable(remote):
    with remote("structured", shuffle=False) as loader:
        batch = next(iter(loader))
    assert (type(batch), type(batch.pair), batch.size()) == (user_code.Batch, user_code.Pair, 4)
    assert type(batch.pair.noise) is np.ndarray
    assert batch.text.to("cpu").input_ids.tolist() == dict(**batch.text)["input_ids"].tolist()
    assert batch.text.input_ids.tolist() == [[0], [1], [2], [3]]


def test_an_exception_arrives_with_its_traceback_and_index(remote):
    with remote("failing", shuffle=False) as loader:
        batches = iter(loader)
        assert next(batches)[0].tolist() == [0, 1, 2, 3]
        with pytest.raises(LoaderError, match="7 ") as caught:
            next(batches)
    for part in ("user_code.py", "in __getitem__", 'return {}["caption"]', "KeyError: 'caption'"):
        assert part in str(caught.value)


def test_a_value_that_cannot_be_sent_is_named(remote):
    message = r"batch\['files'\]\[0\] is a pathlib\S*Path, which cannot be sent"
    with remote("unsendable") as loader, pytest.raises(LoaderError, match=message):
        next(iter(loader))


@pytest.mark.parametrize(
    "dataset",
    [
        "text_image",
        "sdxl",
        "aspect_buckets",
        "aspect_blocks",
        "precached",
        "synthetic",
        "bucketed_captions",
        "class_conditional",
        "test_mode",
        "tokenizer_images",
        "token_shards",
        "token_lines",
        "mapped",
        "own",
        "mixup",
    ],
)
def test_the_workers_give_the_bytes_of_this_process_and_resume_its_cursor(remote, config, dataset):
    with LocalLoader(config, dataset=dataset, batch_size=4, seed=3) as local, remote(dataset) as loader:
        local.set_epoch(2)
        batches = iter(local)
        next(batches)
        loader.load_state_dict(local.state_dict())
        expected = list(batches)
        assert expected
        assert same(list(loader), expected)
