"""Accelerate in this process: what needs no second rank. An epoch is 9 batches of 4, or 10 with its tail."""

from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from batchclient import LoaderError, RemoteLoader, huggingface
from support.toys import indices


@pytest.fixture(autouse=True)
def forget_accelerators():
    """Their state is global."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def connect(server):
    loaders = []

    def connect(dataset="numbers", **options):
        loaders.append(RemoteLoader(server, dataset, batch_size=4, **options))
        return loaders[-1]

    yield connect
    for loader in loaders:
        loader.close()


@pytest.fixture
def epochs(connect):
    loader = connect()
    return [indices(loader) for _ in range(3)]


def prepare(loader):
    return huggingface.prepare(Accelerator(cpu=True), loader)


def resumed(connect, steps):
    earlier = connect()
    earlier.skip(steps)
    loader = connect()
    loader.load_state_dict(earlier.state_dict())
    return loader


# A prepared loader


def test_batches_go_to_the_accelerators_device(connect):
    accelerator = Accelerator(cpu=True)
    accelerator.state.device = torch.device("meta")
    assert next(iter(huggingface.prepare(accelerator, connect())))["index"].is_meta


def test_it_has_the_attributes_of_accelerates_own_loader(connect):
    def attributes(loader):
        names = ["end_of_dataloader", "remainder", "total_dataset_length"]
        return [[getattr(loader, name) for name in names] for _ in loader]

    theirs = Accelerator(cpu=True).prepare(DataLoader(range(37), batch_size=4))
    ours = prepare(connect(drop_last=False))
    assert ours.total_batch_size == theirs.total_batch_size
    assert attributes(ours) == attributes(theirs)


def test_skipping_without_a_cursor_reads_no_earlier_batch(connect, epochs):
    loader = connect()
    prepared = prepare(loader)
    prepared.set_epoch(1)
    rest = skip_first_batches(prepared, 6)
    assert len(rest) == 3
    assert indices(rest) == epochs[1][24:]
    assert loader.stats()["batches"] == 3
    assert indices(prepared) == epochs[2]


@pytest.mark.parametrize("done", [0, 4, 9])
def test_skipping_a_whole_epoch_leaves_the_next_whole(connect, epochs, done):
    prepared = prepare(resumed(connect, done))
    assert list(skip_first_batches(prepared, 9)) == []
    assert indices(prepared) == epochs[1]


@pytest.mark.parametrize(("skipped", "first"), [(2, 4), (6, 6)])
def test_a_skip_that_disagrees_with_the_cursor_repeats_nothing(connect, epochs, caplog, skipped, first):
    rest = skip_first_batches(prepare(resumed(connect, 4)), skipped)
    assert indices(rest) == epochs[0][4 * first :]
    assert f"skips {skipped} batches, but the cursor is past 4" in caplog.text


def test_an_endless_loader_skips_from_the_start_of_the_run(connect, epochs):
    rest = skip_first_batches(prepare(connect(endless=True)), 11)
    assert indices(islice(rest, 7)) == epochs[1][8:]


def test_accelerate_forgets_a_pass_that_is_left(connect):
    for _ in prepare(connect()):
        assert GradientState().in_dataloader
        break
    assert not GradientState().in_dataloader


def test_an_evaluation_is_whole_after_load_state(connect, tmp_path):
    accelerator = Accelerator(cpu=True)
    validation = huggingface.prepare(accelerator, connect("numbers_validation"))
    next(iter(validation))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert indices(validation) == list(range(37))


def test_a_checkpoint_of_a_registered_bare_loader_still_loads(connect, epochs, tmp_path):
    before = Accelerator(cpu=True)
    before.register_for_checkpointing(resumed(connect, 4))
    before.save_state(tmp_path)

    accelerator = Accelerator(cpu=True)
    prepared = huggingface.prepare(accelerator, connect())
    accelerator.register_for_checkpointing(prepared)
    accelerator.load_state(tmp_path)
    assert indices(prepared) == epochs[0][16:]


def test_a_checkpoint_without_a_cursor_does_not_start_the_data_over(connect, epochs, tmp_path):
    accelerator = Accelerator(cpu=True)
    accelerator.save_state(tmp_path)
    prepared = huggingface.prepare(accelerator, connect())
    accelerator.load_state(tmp_path)
    prepared.set_epoch(0)
    with pytest.raises(LoaderError, match="holds no cursor"):
        next(iter(prepared))
    assert indices(skip_first_batches(prepared, 4)) == epochs[0][16:]
    assert indices(huggingface.prepare(accelerator, connect())) == epochs[0]


def test_a_checkpoint_from_before_the_first_step_starts_at_the_first_batch(connect, epochs, tmp_path):
    accelerator = Accelerator(cpu=True)
    prepared = huggingface.prepare(accelerator, connect())
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert indices(prepared) == epochs[0]


def test_join_uneven_inputs_turns_padding_off_inside_its_block(connect):
    def samples():
        return sorted(number for loader in ranks for number in indices(loader))

    accelerator = Accelerator(cpu=True)
    ranks = [
        huggingface.prepare(accelerator, connect("numbers_validation", rank=n, world_size=2)) for n in (0, 1)
    ]
    # The method does nothing without several devices, and Join needs a process group.
    with (
        mock.patch.object(Accelerator, "multi_device", True),
        mock.patch("torch.distributed.algorithms.join.Join"),
        mock.patch("accelerate.accelerator.Join", create=True),
        accelerator.join_uneven_inputs([], even_batches=False),
    ):
        assert samples() == list(range(37))
    assert len(samples()) == 40


@pytest.mark.parametrize("process", range(4))
def test_deepspeeds_tensor_parallel_processes_share_their_batches(connect, monkeypatch, process):
    expected = indices(connect(rank=process // 2, world_size=2))
    accelerator = Accelerator(cpu=True)
    plugin = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": 2}})
    monkeypatch.setattr(AcceleratorState, "deepspeed_plugin", plugin)
    monkeypatch.setattr(Accelerator, "num_processes", 4)
    monkeypatch.setattr(Accelerator, "process_index", process)
    monkeypatch.setenv("RANK", str(process))
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert indices(huggingface.prepare(accelerator, connect())) == expected


def test_mistakes_with_prepare_are_named(connect, monkeypatch):
    with pytest.raises(TypeError, match="not a DataLoader"):
        prepare(DataLoader(connect()))
    with pytest.raises(TypeError, match="no single samples"):
        prepare(connect()).dataset[0]
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    with pytest.raises(LoaderError, match="turn split_batches off"):
        huggingface.prepare(splitting, connect(rank=0, world_size=2))

    alone = Accelerator(cpu=True)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(LoaderError, match="one of 2 ranks, but Accelerate has 1"):
        huggingface.prepare(alone, connect())


# A loader that is not prepared


def test_a_bare_loader_is_refused_beside_an_accelerator(connect):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(connect())
    with pytest.raises(LoaderError, match=r"iterate over batchclient\.huggingface\.prepare"):
        next(iter(loader))
    assert indices(connect("numbers_validation")) == list(range(37))


def test_a_bare_loader_works_where_accelerate_was_only_used_earlier(connect, epochs):
    Accelerator(cpu=True)
    assert indices(connect()) == epochs[0]


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_dataloader_around_the_loader_is_refused(connect, dispatch):
    settings = DataLoaderConfiguration(dispatch_batches=dispatch)
    wrapped = Accelerator(cpu=True, dataloader_config=settings).prepare(
        DataLoader(connect(), batch_size=None)
    )
    with pytest.raises(LoaderError, match="no DataLoader around the loader"):
        next(iter(wrapped))
