import random

import numpy as np
import pytest
import torch
from scipy import stats

from batchclient import CursorMismatch, LoaderError
from batchserver import BatchServerError, LocalLoader
from support import user_code
from support.images import jpeg_bytes
from support.pipeline_checks import pipeline, same

CODE = "support.user_code"


def loader(factory="Noisy", batch_size=4, seed=0, dataset=None, **keys):
    adapter = {"type": "torch_dataset", "factory": f"{CODE}:{factory}", **keys}
    config = {"datasets": {"train": {"pipeline": adapter, **(dataset or {})}}}
    return LocalLoader(config, dataset="train", batch_size=batch_size, seed=seed)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("factory", ["Noisy", "split"])
def test_batches_neither_follow_nor_move_the_global_generators(factory):
    seed_everything(1)
    untouched = global_draws()
    seed_everything(1)
    first = list(loader(factory))
    assert global_draws() == untouched
    seed_everything(2)
    assert same(list(loader(factory)), first)


def test_draws_differ_by_position_epoch_and_seed_but_not_by_batch_size():
    def draws(made):
        return torch.cat([noise for _, noise in made])

    first = loader(kwargs={"count": 200})
    epochs = [draws(first), draws(first), draws(loader(kwargs={"count": 200}, seed=1))]
    assert torch.equal(draws(loader(kwargs={"count": 200}, batch_size=50)), epochs[0])
    values = torch.cat(epochs).flatten()
    assert len(values.unique()) == 1800
    assert stats.kstest(values, "uniform").pvalue > 0.001


def test_an_epoch_has_each_item_once():
    assert sorted(index for indices, _ in loader() for index in indices.tolist()) == list(range(12))


def test_a_cursor_survives_new_arguments_but_not_a_new_version():
    first = loader(version="1", kwargs={"root": "/mnt/a"})
    next(iter(first))
    state, rest = first.state_dict(), list(first)
    moved = loader(version="1", kwargs={"root": "/data"})
    moved.load_state_dict(state)
    assert same(list(moved), rest)
    with pytest.raises(CursorMismatch, match=r"fingerprint|records"):
        changed = loader(version="2")
        changed.load_state_dict(state)
        list(changed)


def test_arguments_are_part_of_the_identity_but_mount_points_are_not():
    def identity(**kwargs):
        return pipeline("torch_dataset", factory="a:b", kwargs=kwargs).identity()

    assert identity(roots=["/mnt/a"], size=1) == identity(roots=["~/data"], size=1)
    assert identity(roots=["/mnt/a"], size=1) != identity(roots=["/mnt/a"], size=2)


def test_a_dataset_may_ask_for_a_substitute():
    indices = torch.cat(list(loader("Picky", kwargs={"fail_at": 5, "count": 400}, batch_size=100))).tolist()
    assert (len(indices), set(range(400)) - set(indices)) == (400, {5})


@pytest.fixture
def files(tmp_path):
    """The arguments of a `Files` whose item 5 is cut short."""
    for index in range(40):
        (tmp_path / f"{index}.jpg").write_bytes(jpeg_bytes(32, 32)[: -40 if index == 5 else None])
    return {"root": str(tmp_path), "count": 40}


def test_an_exception_names_the_key_that_would_make_it_a_bad_record(files):
    with pytest.raises(LoaderError, match=r"sample 5 .*truncated.*add OSError to bad_record_errors"):
        list(loader("Files", kwargs=files))


def test_a_named_exception_is_a_bad_record(files):
    errors = ["PIL:UnidentifiedImageError", "OSError"]
    indices = torch.cat(list(loader("Files", kwargs=files, bad_record_errors=errors))).tolist()
    assert (len(indices), set(range(40)) - set(indices)) == (40, {5})


def test_a_failed_read_is_never_a_bad_record(files, tmp_path):
    (tmp_path / "7.jpg").unlink()
    with pytest.raises(LoaderError, match=r"sample 7 .*FileNotFoundError.*7\.jpg"):
        list(loader("Files", kwargs=files, bad_record_errors=["Exception"]))


@pytest.mark.parametrize("factory", ["OnlyBatches", "ItemsAndBatches"])
def test_batched_reads_as_a_dataloader_does_and_repeats_its_draws(factory):
    def batches():
        return list(loader(factory, batched=True, dataset={"shuffle": False}))

    first = batches()
    theirs = list(torch.utils.data.DataLoader(getattr(user_code, factory)(), batch_size=4))
    assert same([batch[:2] for batch in first], [batch[:2] for batch in theirs])
    assert len(torch.cat([batch[2] for batch in first]).unique()) == 8
    assert same(batches(), first)


def test_without_batched_an_item_does_not_depend_on_its_batch():
    assert all(torch.equal(index, largest) for index, largest, _ in loader("ItemsAndBatches"))


@pytest.mark.parametrize(
    ("factory", "keys", "message"),
    [
        ("Stream", {}, "returned Stream, an IterableDataset"),
        ("Path", {}, "lacks __len__ or __getitem__"),
        ("OnlyBatches", {}, "set `batched: true`"),
        ("Noisy", {"batched": True}, "has no __getitems__"),
        ("OnlyBatches", {"batched": True, "map": "a:b"}, "work on single items"),
        ("Noisy", {"bad_record_errors": ["UnidentifiedImageError"]}, "is not an exception; name one such as"),
        ("Noisey", {}, "did you mean 'Noisy'"),
        ("np", {}, "is a module; name a function or a class"),
        ("Noisy", {"kwargs": {"cont": 3}}, "unexpected keyword argument 'cont'.*check kwargs"),
        ("jittered_folder", {"kwargs": {"root": "/absent"}}, r"FileNotFoundError.*/absent.*folder\.py:\d+"),
        ("Noisy", {"kwargs": {"count": 0}}, "has no items"),
        ("Noisy", {"collate_fn": "mixup"}, "write it as package.module:name"),
        ("Noisy", {"dataset": {"source": {"type": "jsonl", "path": "x"}}}, "remove the `source` key"),
    ],
)
def test_what_cannot_be_served_is_named(factory, keys, message):
    with pytest.raises(BatchServerError, match=message):
        list(loader(factory, **keys))


def test_a_cache_that_could_save_nothing_counts_no_hits():
    made = loader(dataset={"cache": {"size": "1MB"}})
    assert len([*made, *made]) == 6
    assert not made.stats()["cache_hit_rate"]
