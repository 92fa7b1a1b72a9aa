"""Accelerate in this process: what needs no second rank. An epoch is 9 batches of 4, or 10 with its tail."""

from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from batchclient import LoaderError, RemoteLoader, huggingface
from support.toys import indices


@pytest.fixture(autouse=True)
def forget_accelerators():
    """Their state is global, and every later loader in this process would warn of it."""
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


def wrap(loader, dispatch=True, batch_size=None):
    """As programs did before there was `prepare`."""
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    return accelerator.prepare(DataLoader(loader, batch_size=batch_size))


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


def test_a_checkpoint_of_a_registered_bare_loader_still_loads(connect, epochs, tmp_path, caplog):
    before = Accelerator(cpu=True)
    before.register_for_checkpointing(resumed(connect, 4))
    before.save_state(tmp_path)

    accelerator = Accelerator(cpu=True)
    prepared = huggingface.prepare(accelerator, connect())
    accelerator.register_for_checkpointing(prepared)
    accelerator.load_state(tmp_path)
    assert indices(prepared) == epochs[0][16:]
    assert "no cursor" not in caplog.text


def test_a_checkpoint_without_a_cursor_is_warned_of(connect, tmp_path, caplog):
    accelerator = Accelerator(cpu=True)
    accelerator.save_state(tmp_path)
    huggingface.prepare(accelerator, connect())
    accelerator.load_state(tmp_path)
    assert "holds no cursor" in caplog.text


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
    with pytest.raises(LoaderError, match="one of 2 ranks, but Accelerate trains 1"):
        huggingface.prepare(alone, connect())


# A loader that is not prepared


def test_a_bare_loader_works_and_is_warned_once(connect, epochs, caplog):
    assert "Accelerate" not in caplog.text
    loader = Accelerator(cpu=True).prepare(connect())
    assert [indices(loader) for _ in range(3)] == epochs
    assert caplog.text.count("Accelerate does not know this loader") == 1


@pytest.mark.parametrize("dispatch", [False, True])
def test_the_cursor_leaves_out_what_a_wrapper_has_read_ahead(connect, dispatch):
    bare = connect()
    expected = [(bare.state_dict(), bare.last_batch) for _ in range(2) for _ in bare]
    loader = connect()
    wrapped = wrap(loader, dispatch)
    assert [(loader.state_dict(), loader.last_batch) for _ in range(2) for _ in wrapped] == expected


def test_a_batch_that_was_read_ahead_comes_in_the_next_pass(connect, epochs):
    loader = connect()
    first = indices(islice(wrap(loader), 2))
    assert first + indices(loader) == epochs[0]


def test_a_wrapper_resumes_exactly_or_is_refused(connect, epochs):
    assert indices(wrap(resumed(connect, 4))) == epochs[0][16:]
    assert indices(skip_first_batches(wrap(connect()), 4)) == epochs[0][16:]
    wrapped = wrap(resumed(connect, 13))
    with pytest.raises(LoaderError, match="go back to epoch 0 from the loaded cursor's epoch 1"):
        list(wrapped)
    wrapped.set_epoch(1)
    assert indices(wrapped) == epochs[1][16:]

    with pytest.raises(LoaderError, match="would drop as many again"):
        list(skip_first_batches(wrap(resumed(connect, 4)), 4))
    assert len(list(wrap(connect(), batch_size=3))) == 3
    with pytest.raises(LoaderError, match="reads 3 batches ahead"):
        list(wrap(resumed(connect, 4), batch_size=3))


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_dataloader_that_accelerate_would_shard_again_is_refused(connect, dispatch):
    device = Accelerator(cpu=True).device
    wrapped = DataLoader(connect(rank=0, world_size=2), batch_size=None if dispatch else 1)
    prepared = prepare_data_loader(wrapped, device, 2, 0, put_on_device=True, dispatch_batches=dispatch)
    with pytest.raises(LoaderError, match="Accelerate would shard"):
        next(iter(prepared))
