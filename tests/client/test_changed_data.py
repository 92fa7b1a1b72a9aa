"""Resuming on data that has changed. `LocalLoader` and `RemoteLoader` share all of this."""

import itertools
import json
import pickle
import shutil

import pytest

from batchclient import CursorMismatch
from batchproto import batch_pb2 as pb
from batchserver import LocalLoader
from batchserver.local.in_process import LocalTransport
from support.images import write_image_folder
from support.toys import indices, lines_source, numbers, visits


class Data:
    """A list of records that can grow, and loaders that find it as it is then."""

    def __init__(self, folder):
        self.folder = folder
        self.index_dir = folder / "index"
        self.ids = []
        self.add(range(12))

    def add(self, ids):
        self.ids += ids
        self.source = lines_source(self.folder / "records.jsonl", self.ids)

    def loader(self, dataset=None, state=None, **options):
        dataset = dataset or numbers(source=self.source)
        config = {"server": {"index_dir": str(self.index_dir)}, "datasets": {"train": dataset}}
        loader = LocalLoader(config, **{"batch_size": 2, "on_mismatch": "finish_epoch", **options})
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    def interrupted(self, dataset=None, **options):
        """A cursor two steps into epoch 0, and the rest of that epoch. The data then grows."""
        loader = self.loader(dataset, **options)
        batches = iter(loader)
        list(itertools.islice(batches, 2))
        state = loader.state_dict()
        rest = visits(itertools.islice(batches, loader.num_batches - 2))
        self.add(range(12, 16))
        return state, rest

    def fresh_epoch(self, epoch):
        loader = self.loader()
        loader.set_epoch(epoch)
        return visits(loader)


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path)


@pytest.mark.parametrize("sets_epochs", [False, True])
def test_the_epoch_ends_on_the_old_records_and_the_next_has_the_new(data, sets_epochs):
    state, rest = data.interrupted()
    loader = data.loader(state=state)
    seen = []
    for epoch in range(3):
        if sets_epochs:
            loader.set_epoch(epoch)
        seen.append((visits(loader), len(loader)))
    assert seen == [(rest, 6), (data.fresh_epoch(1), 8), (data.fresh_epoch(2), 8)]
    data.loader(state=loader.state_dict(), on_mismatch="raise")


def test_an_endless_pass_and_a_skip_move_at_the_same_step(data):
    state, rest = data.interrupted()
    expected = rest + data.fresh_epoch(1) + data.fresh_epoch(2)
    for skipped in (0, 4, 5, 13):
        loader = data.loader(state=state, endless=True)
        loader.skip(skipped)
        assert visits(itertools.islice(loader, 20 - skipped)) == expected[2 * skipped :]


def test_epochs_that_a_skip_passed_over_stay_empty_across_the_move(data):
    state, _ = data.interrupted()
    loader = data.loader(state=state)
    loader.skip(5)
    seen = []
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        seen.append(visits(loader))
    assert seen == [[], data.fresh_epoch(1)[2:]]


def test_a_look_at_the_next_epoch_does_not_lose_the_loaded_one(data):
    state, rest = data.interrupted()
    loader = data.loader(state=state)
    loader.set_epoch(1)
    assert len(loader) == 8
    loader.set_epoch(0)
    assert visits(loader) == rest


def test_an_unshuffled_loader_moves_when_it_starts_again(data):
    state, rest = data.interrupted(shuffle=False)
    loader = data.loader(state=state, shuffle=False)
    assert visits(loader) == rest and indices(loader) == list(range(16))


def test_the_cursor_holds_the_snapshot_that_it_moves_to(data):
    state, rest = data.interrupted()
    grown = data.loader().state_dict()["fingerprint"]
    next_epoch = data.fresh_epoch(1)
    loader = data.loader(state=state)
    next(iter(loader))
    state = loader.state_dict()
    assert [[], [1, 1, 1, "pad", 1], [0, f'{{"":"{grown}"}}', "next_snapshots", 1, 1, []]] in state["history"]

    data.add(range(16, 20))
    for resumed in (data.loader(state=state), pickle.loads(pickle.dumps(loader)), loader):
        assert [visits(resumed), visits(resumed)] == [rest[2:], next_epoch]


def test_a_loader_that_was_in_use_moves_to_what_is_there_when_it_loads(data):
    state, rest = data.interrupted()
    loader = data.loader()
    assert len(loader) == 8
    data.add(range(16, 20))
    loader.load_state_dict(state)
    assert visits(loader) == rest and sorted(indices(loader)) == list(range(20))


def test_ranks_that_turn_up_after_the_load_finish_and_move_too(data, monkeypatch):
    state, rest = data.interrupted()
    next_epoch = data.fresh_epoch(1)
    loader = data.loader(state=state)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert visits(loader) == rest[2:4] + rest[6:8]
    assert visits(loader)[:2] == next_epoch[2:4]


@pytest.mark.parametrize("kind", ["mixture", "samples_per_epoch"])
def test_the_move_ends_where_next_epoch_would(data, tmp_path, kind):
    dataset = numbers(source=data.source, samples_per_epoch=10)
    if kind == "mixture":
        other = lines_source(tmp_path / "other.jsonl", range(100, 107))
        sources = {"grows": {"source": data.source, "weight": 2}, "stays": {"source": other, "weight": 1}}
        dataset = numbers(source={"type": "mixture", "sources": sources})
    finished = data.loader(dataset)
    list(finished)
    state, rest = data.interrupted(dataset)
    loader = data.loader(dataset, state)
    assert visits(loader) == rest
    dropped = data.loader(dataset, finished.state_dict(), on_mismatch="next_epoch")
    assert visits(loader) == visits(dropped)
    assert loader.state_dict() == dropped.state_dict()


def test_a_loader_that_connects_again_keeps_its_records(data):
    loader = data.loader(on_mismatch="raise")
    expected = data.fresh_epoch(0) + data.fresh_epoch(1)
    seen = visits(loader)
    loader.close()
    data.add(range(12, 16))
    assert seen + visits(loader) == expected


def test_each_mismatch_gives_the_line_that_gets_the_run_going(data):
    def ways_on(**options):
        with pytest.raises(CursorMismatch) as error:
            data.loader(state=state, **options)
        lines = {
            way: f"load_state_dict(state, on_mismatch='{way}')" for way in ("finish_epoch", "next_epoch")
        }
        offered = [way for way, line in lines.items() if line in str(error.value)]
        for way in offered:
            assert list(data.loader(state=state, **{**options, "on_mismatch": way}))
        return offered

    state, _ = data.interrupted()
    assert ways_on(on_mismatch="raise") == ["finish_epoch", "next_epoch"]
    assert ways_on(on_mismatch="raise", shuffle=False) == ["next_epoch"]
    assert ways_on(on_mismatch="finish_epoch", shuffle=False) == ["next_epoch"]
    shutil.rmtree(data.index_dir)
    assert ways_on(on_mismatch="finish_epoch") == ["next_epoch"]


def test_a_move_that_would_relabel_is_refused_until_classes_are_named(data, tmp_path, caplog):
    def dataset(**keys):
        source = {"type": "image_folder", "root": str(tmp_path / "images"), **keys}
        return {"source": source, "pipeline": {"type": "class_conditional", "image_size": 16}}

    def labels(loader):
        return {
            (name.partition("/")[0], label)
            for batch in loader
            for name, label in zip(loader.last_batch.names, batch["labels"].tolist(), strict=True)
        }

    write_image_folder(tmp_path / "images", ["cat", "dog"], 3, size=16)
    state = data.loader(dataset()).state_dict()
    write_image_folder(tmp_path / "images", ["ant"], 2, size=16)
    with pytest.raises(CursorMismatch, match=r"'cat' from 0 to 1.*classes: \["):
        data.loader(dataset(), state, on_mismatch="next_epoch")
    loader = data.loader(dataset(), state)
    assert "will stop at this epoch's end" in caplog.text
    assert labels(loader) == {("cat", 0), ("dog", 1)}
    state = loader.state_dict()
    for move in (lambda: loader.set_epoch(1), lambda: next(iter(loader)), lambda: loader.skip(1)):
        with pytest.raises(CursorMismatch, match=r"classes: \[.?cat.?, .?dog.?, .?ant.?\]"):
            move()
        assert loader.state_dict() == state

    loader = data.loader(dataset(classes=["cat", "dog", "ant"]), state)
    assert labels(loader) == {("cat", 0), ("dog", 1), ("ant", 2)}


def test_notices_and_warnings_are_shown_once(data, caplog, monkeypatch):
    class WarningTransport(LocalTransport):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.describe().notices.append("a notice")

        def take(self, *arguments):
            arrival, latency = super().take(*arguments)
            arrival.header.doubts.append(pb.Doubt(what="odd", fix="set `key`", count=2, names=[b"a"]))
            return arrival, latency

    state, _ = data.interrupted()
    assert not caplog.messages
    config = {
        "server": {"index_dir": str(data.index_dir)},
        "datasets": {"train": numbers(source=data.source)},
    }
    monkeypatch.setattr("batchserver.local.loader.LocalTransport", WarningTransport)
    loader = LocalLoader(config, batch_size=2)
    loader.load_state_dict(state, on_mismatch="finish_epoch")
    list(loader), list(loader)
    assert caplog.messages == [
        "batchserver warns: a notice",
        "batchserver warns, first in the batch of step 2: odd: 2, such as 'a'; set `key`",
    ]
