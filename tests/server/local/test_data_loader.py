"""`LocalLoader(data_loader)`: what it takes from a script's objects, and how it follows them."""

import copy
import logging
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder

from batchclient import CursorMismatch, LoaderError, RemoteLoader
from batchserver import BatchServerError, LocalLoader, cli
from batchserver.local import by_value
from support import data_loaders
from support.data_loaders import Numbers
from support.images import write_image_folder
from support.pipeline_checks import same
from support.servers import environment, running_server


def indices(batches):
    return [batch[0].tolist() for batch in batches]


def flat(batches):
    return [index for batch in indices(batches) for index in batch]


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


@pytest.mark.parametrize("keywords", [{"batch_size": 5}, {"batch_size": 5, "drop_last": True}, {}])
def test_an_unshuffled_data_loader_keeps_its_batches(keywords):
    data_loader = DataLoader(Numbers(), **keywords)
    loader = LocalLoader(data_loader)
    assert indices(loader) == indices(data_loader) and len(loader) == len(data_loader)
    assert (loader.batch_size, loader.drop_last) == (data_loader.batch_size, data_loader.drop_last)
    assert loader.dataset is data_loader.dataset and len(loader.sampler) == 24


def test_keywords_override_the_data_loader_and_a_dataset_takes_its_keywords():
    loader = LocalLoader(DataLoader(Numbers(), 5), batch_size=7, shuffle=True, drop_last=True, seed=1)
    assert list(map(len, indices(loader))) == [7, 7, 7] and flat(loader) != list(range(21))
    loader = LocalLoader(list("abcde"), batch_size=2, collate_fn="".join, sampler=[4, 0, 3], pin_memory=False)
    assert list(loader) == ["ea", "d"]
    assert list(LocalLoader(DataLoader([(1, "a"), (2, "b")], batch_size=None))) == [[1, "a"], [2, "b"]]


def test_each_unshuffled_pass_starts_at_the_beginning_with_new_draws():
    loader = LocalLoader(Numbers(), batch_size=8)
    next(iter(loader))
    assert loader.step_in_epoch == 0
    first, second = list(loader), list(loader)
    assert flat(first) == flat(second) == list(range(24))
    assert not torch.equal(first[0][1], second[0][1])


def test_the_seed_is_the_samplers_the_generators_or_torchs(seeded_torch):
    dataset = Numbers()
    expected = flat(LocalLoader(dataset, batch_size=4, shuffle=True, seed=7))
    assert sorted(expected) == list(range(24)) != expected
    assert (
        flat(LocalLoader(DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 1, 0, seed=7))))
        == expected
    )
    generator = torch.Generator().manual_seed(7)
    assert flat(LocalLoader(DataLoader(dataset, 4, shuffle=True, generator=generator))) == expected
    assert flat(LocalLoader(DataLoader(dataset, 4, shuffle=True))) != expected
    torch.manual_seed(7)
    assert flat(LocalLoader(DataLoader(dataset, 4, shuffle=True))) == expected


def test_several_ranks_need_a_seed_to_shuffle(second_of_two_ranks):
    with pytest.raises(LoaderError, match="same `seed`"):
        list(LocalLoader(DataLoader(Numbers(), 4, shuffle=True)))
    assert len(flat(LocalLoader(DataLoader(Numbers(), 4, shuffle=True), seed=0))) == 12


def test_a_generator_that_may_differ_between_ranks_is_no_seed(second_of_two_ranks):
    def of_rank(rank):
        return DataLoader(Numbers(), 4, shuffle=True, generator=torch.Generator().manual_seed(7 + rank))

    with pytest.raises(LoaderError, match="same `seed`"):
        list(LocalLoader(of_rank(1)))
    shares = [flat(LocalLoader(of_rank(rank), seed=7, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(24))


def test_a_sequential_sampler_is_sharded_only_on_request(second_of_two_ranks):
    assert flat(LocalLoader(DataLoader(Numbers(8), 2))) == list(range(8))
    assert flat(LocalLoader(DataLoader(Numbers(8), 2), world_size=2)) == [2, 3, 6, 7]


def test_a_distributed_sampler_scores_each_sample_once_in_equal_steps():
    dataset = Numbers(13)
    samplers = [DistributedSampler(dataset, 3, rank, shuffle=False) for rank in range(3)]
    ranks = [list(LocalLoader(DataLoader(dataset, 2, sampler=sampler))) for sampler in samplers]
    assert sorted(index for batches in ranks for index in flat(batches)) == list(range(13))
    assert len(set(map(len, ranks))) == 1


def test_set_epoch_on_the_scripts_own_sampler_moves_the_loader():
    def made():
        sampler = DistributedSampler(Numbers(), 2, 1)
        return sampler, LocalLoader(DataLoader(sampler.dataset, 4, sampler=sampler))

    sampler, loader = made()
    epochs = [indices(loader) for _ in range(3)]
    sampler.set_epoch(1)
    assert (loader.epoch, indices(loader)) == (1, epochs[1])
    sampler.set_epoch(0)
    states = [loader.state_dict() for _ in loader]

    for done, state in enumerate(states, 1):
        sampler, loader = made()
        loader.load_state_dict(state)
        seen = []
        for epoch in range(loader.epoch, 2):
            sampler.set_epoch(epoch)
            seen += [
                (epoch, step, batch[0].tolist()) for step, batch in enumerate(loader, loader.step_in_epoch)
            ]
        assert seen == [(epoch, step, epochs[epoch][step]) for epoch in range(2) for step in range(3)][done:]
    assert pickle.loads(pickle.dumps(sampler)).epoch == 1


def test_a_sampler_with_replicas_resumes_on_another_world_size():
    def steps(world_size, state=None):
        loaders = [LocalLoader(data_loaders.repeated_numbers(world_size, rank)) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        for batches in zip(*loaders, strict=True):
            yield (
                sorted((index, float(draw)) for batch in batches for index, draw in batch),
                loaders[0].state_dict(),
            )

    unbroken, states = zip(*steps(2), strict=True)
    assert [samples for samples, _ in steps(3, states[0])] == list(unbroken[1:])


def test_a_batch_sampler_makes_the_batches():
    batches = [[3, 1, 2], [0], [5, 4]]
    loader = LocalLoader(DataLoader(Numbers(), batch_sampler=batches))
    assert indices(loader) == batches and len(loader) == 3
    with pytest.raises(ValueError, match="batch_size cannot be changed"):
        LocalLoader(DataLoader(Numbers(), batch_sampler=BatchSampler(range(9), 2, False)), batch_size=4)


def test_changes_to_the_scripts_objects_apply_from_the_next_epoch(tmp_path):
    numbers = Numbers(8)
    sampler = WeightedRandomSampler([1, 0] * 4, 8)
    loader = LocalLoader(DataLoader(numbers, 4, sampler=sampler))
    assert set(flat(loader)) <= {0, 2, 4, 6}
    loader.sampler.weights = 1 - sampler.weights
    assert set(flat(loader)) <= {1, 3, 5, 7} and loader.epoch == 1

    loader = LocalLoader(numbers, batch_size=4, shuffle=True)
    list(loader)
    loader.set_epoch(5)
    numbers.count = 12
    assert sorted(flat(loader)) == list(range(12)) and loader.epoch == 5

    steps = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
    images = ImageFolder(write_image_folder(tmp_path, 2, 2), steps)
    loader = LocalLoader(images, batch_size=4, shuffle=True)
    assert [batch[0].shape[-1] for batch in loader] == [8]
    steps.transforms[0] = transforms.CenterCrop(12)
    assert [batch[0].shape[-1] for batch in loader] == [12] and "recipe" in repr(loader)
    del images.samples[0]
    assert [len(batch[0]) for batch in loader] == [3] and "`samples`" in repr(loader)
    assert loader.epoch == 2


NOTEBOOK = """
import numpy as np, torch
from torch.utils.data import DataLoader, DistributedSampler
from batchserver import LocalLoader
import settings

settings.SCALE = 10
shift = 0

class Rows:
    def __init__(self):
        self.table = torch.arange(40_000).reshape(4, -1)
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return settings.scaled(int(self.table[index, 0]) // 10_000) + shift

sampler = DistributedSampler(Rows(), 1, 0, shuffle=False)
given = DataLoader(sampler.dataset, 2, sampler=sampler, num_workers=1, collate_fn=lambda items: items)
loader = LocalLoader(given)
for epoch in range(3):
    sampler.set_epoch(epoch)
    shift = epoch // 2
    print(list(loader), psutil.Process().children()[0].pid)
"""


def test_objects_of_a_script_without_a_file_reach_the_workers_and_follow_its_globals(tmp_path):
    (tmp_path / "settings.py").write_text("SCALE = 1\ndef scaled(value):\n    return value * SCALE\n")
    command = [sys.executable, "-c", f"import psutil\n{NOTEBOOK}"]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    batches, workers = zip(*(line.rsplit(" ", 1) for line in result.stdout.splitlines()), strict=True)
    assert batches == ("[[0, 10], [20, 30]]", "[[0, 10], [20, 30]]", "[[1, 11], [21, 31]]")
    assert workers[0] == workers[1] != workers[2]


def test_a_memory_map_is_opened_again_and_large_arrays_are_stored_once(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(1_000_000).reshape(-1, 10))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")[5::3, 2:]
    table = torch.arange(100_000)
    given = DataLoader([rows, table, table])
    handover = by_value.Handover(given, to_workers=True)
    assert table.nbytes < os.fstat(*handover.fds).st_size < table.nbytes + 10_000
    loaded = by_value.data_loader(**handover.kwargs).dataset
    assert np.array_equal(loaded[0], rows) and torch.equal(loaded[1], table)
    loaded[1][0] = 9
    assert by_value.data_loader(**handover.kwargs).dataset[1][0] == 0 and handover.holds(given)
    table[-1] = 0
    assert not handover.holds(given)


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def test_what_cannot_be_served_is_refused_with_the_reason():
    for given in (Stream(), DataLoader(Stream())):
        with pytest.raises(BatchServerError, match="IterableDataset, whose items cannot be read by position"):
            LocalLoader(given, batch_size=2)
    with pytest.raises(BatchServerError, match="Doubling has its own __iter__"):
        LocalLoader(Doubling(range(4)))
    with pytest.raises(LoaderError, match=r"cannot be pickled.*lock.*workers=0"):
        LocalLoader([threading.Lock()], batch_size=1, workers=1)
    with pytest.raises(TypeError, match="needs a batch_size"):
        LocalLoader(Numbers())


class Padded(Numbers):
    def __getitems__(self, indices):
        return [(max(indices), torch.rand(())) for _ in indices]


class Looped(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_getitems_is_used_unless_it_is_a_loop_that_draws():
    assert indices(LocalLoader(Subset(Padded(), range(4)), batch_size=2)) == [[1, 1], [3, 3]]
    draws = [
        torch.cat([draw for _, draw in LocalLoader(Looped(), batch_size=size, seed=0)]) for size in (2, 3)
    ]
    assert torch.equal(*draws)


def opening_in_workers():
    def open_files(worker_id):
        get_worker_info().dataset.offset = 100

    return DataLoader(Numbers(2), 2, num_workers=1, worker_init_fn=open_files)


def test_a_factorys_worker_init_fn_runs():
    pipeline = {"type": "torch_dataset", "factory": f"{__name__}:opening_in_workers"}
    assert flat(LocalLoader({"datasets": {"train": {"pipeline": pipeline}}}, batch_size=2)) == [100, 101]


def test_a_cursor_does_not_load_on_another_split():
    state = LocalLoader(Subset(Numbers(), [1, 2, 3]), batch_size=1).state_dict()
    with pytest.raises(CursorMismatch):
        LocalLoader(Subset(Numbers(), [1, 2, 4]), batch_size=1).load_state_dict(state)


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_goes_on_from_the_same_place(copied):
    loader = LocalLoader(Numbers(), batch_size=4, shuffle=True)
    next(iter(loader))
    assert same(list(copied(loader)), list(loader))


def test_timms_prefetcher_saves_the_cursor_of_the_batch_in_the_loop():
    from timm.data.loader import PrefetchLoader

    def made():
        images = [(torch.zeros(3, 2, 2, dtype=torch.uint8), label) for label in range(8)]
        wrapper = PrefetchLoader(DataLoader(images, 2, shuffle=True), device=torch.device("cpu"))
        with pytest.raises(TypeError, match=r"wrapper\.loader = LocalLoader"):
            LocalLoader(wrapper)
        wrapper.loader = LocalLoader(wrapper.loader, seed=3)
        wrapper.sampler.set_epoch(1)
        assert not wrapper.mixup_enabled and wrapper.batch_sampler is None and len(wrapper.dataset) == 8
        return wrapper

    first = made()
    labels, states = zip(*((batch[1].tolist(), first.loader.state_dict()) for batch in first), strict=True)
    resumed = made()
    resumed.loader.load_state_dict(states[1])
    assert resumed.loader.step_in_epoch == 2
    assert [batch[1].tolist() for batch in resumed] == list(labels[2:])


def test_init_writes_a_config_on_which_a_local_cursor_loads(tmp_path, monkeypatch, caplog):
    images = write_image_folder(tmp_path / "images", ["007", "no", "cat"], 3)
    monkeypatch.setenv("IMAGES", str(images))
    datasets = {}
    for name in ("weighted_images", "repeated_numbers", "validation_numbers"):
        assert cli.main(["init", f"support.data_loaders:{name}", "--output", str(tmp_path / name)]) == 0
        datasets[name] = yaml.safe_load((tmp_path / name).read_text())["datasets"]["train"]
    assert [keys["pipeline"]["type"] for keys in datasets.values()] == ["recipe", *["torch_dataset"] * 2]

    with running_server({"datasets": datasets}, tmp_path / "server") as server:
        for name in datasets:
            local = LocalLoader(getattr(data_loaders, name)())
            batches, states = zip(*((batch, local.state_dict()) for batch in local), strict=True)
            with RemoteLoader(server.address, name, batch_size=local.batch_size) as remote:
                remote.load_state_dict(states[0])
                assert remote.step_in_epoch == 1
                assert same(list(remote), list(batches[1:]))
                assert len(remote.dataset) == len(local.dataset)
                assert remote.dataset.classes == list(local.dataset.classes)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
