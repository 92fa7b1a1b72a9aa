"""What a saved cursor holds beyond its place: a long history, and the pipeline's settings."""

import base64
import json
import random
import zlib

import pytest

from batchclient import CursorMismatch
from batchclient.cursor import Cursor, EpochPlan
from batchproto import batch_pb2 as pb
from batchproto.rpc import VERSION
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.history import past_step
from batchproto.stream.schedule import Layout
from batchproto.stream.streams import MixedSource, Stream
from batchserver import LocalLoader
from support.toys import config_of, numbers


def loader_of(dataset, **options):
    return LocalLoader(config_of(dataset), **{"batch_size": 2, **options})


def cut_short(loader, epochs):
    """Take a step of each epoch, as Lightning's `limit_train_batches` would, and skip some more."""
    taken = []
    for epoch in epochs:
        loader.set_epoch(epoch)
        next(iter(loader))
        taken.append(loader.last_batch)
        loader.skip(epoch * epoch % 7)
    return taken


def places(state, steps):
    history = Checkpoint.from_dict(state).history
    return [past_step(history, step, rank=0).place for step in steps]


def test_a_thousand_short_epochs_stay_small_and_can_all_be_replayed():
    loader = loader_of(numbers(1_281_167))
    taken = cut_short(loader, range(1000))
    text = json.dumps(loader.state_dict())
    assert len(text) < 30_000
    found = places(json.loads(text), [info.step for info in taken])
    assert [(place.epoch, place.position) for place in found] == [(epoch, 0) for epoch in range(1000)]


def test_so_do_those_of_a_mixture_of_256_sources():
    """With no loader, which would have 256 indexes to build."""
    sources = [
        MixedSource(f"source_{n}", f"source_{n}", random.Random(n).randbytes(16).hex(), 977 * n + 1, n + 1, 0)
        for n in range(256)
    ]
    stream = Stream(0, "", "shuffle/1", 10**6, 1, tuple(sources))
    cursor = Cursor(
        EpochPlan(pb.Description(), stream, Layout(10**6, 8, 25, "drop", 200)), rank=0, restarts=False
    )
    for epoch in range(1000):
        cursor = cursor.set_epoch(epoch).skip(1 + epoch * epoch % 7)
    text = json.dumps(Checkpoint("train", stream, cursor.place, cursor.history).to_dict())
    assert len(text) < 60_000
    history = Checkpoint.from_dict(json.loads(text)).history
    assert [segment.start.drawn for segment in history] == [epoch * 10**6 for epoch in range(1000)]
    assert history[0].stream == history[-1].stream == stream


STREAM = [42, "3864ffa9fa0ac2e17fa594a429cf03ff", "shuffle/1", 100, 1, []]


def note(kind, text):
    return [[], [1, 1, 1, "pad", 1], [0, text, kind, 1, 1, []]]


def test_the_notes_keep_their_form():
    """Users store these, so later releases must read them."""
    loader = loader_of(numbers(100), seed=42)
    settings = note("settings", '{"count":"100","revision":"1","type":"support.toys:Numbers"}')
    assert loader.state_dict()["history"] == [note("release", VERSION), settings]

    layout = [100, 1, 2, "drop", 2]
    runs = [[STREAM, [[[0, 0, 0, 0, 0, 0, 0], layout], [[3, 5, 0, 0, 0, 500, 500], layout]]]]
    segments = note("segments", base64.b64encode(zlib.compress(json.dumps(runs).encode())).decode())
    later = [[4, 9, 0, 0, 0, 900, 900], layout, STREAM]
    found = places({**loader.state_dict(), "history": [settings, segments, later]}, [2, 3, 5])
    assert [(place.epoch, place.position) for place in found] == [(0, 4), (5, 0), (9, 2)]


@pytest.mark.parametrize(
    "row",
    [
        note("segments", "no base64"),
        note("segments", base64.b64encode(b"no zlib").decode()),
        note("segments", base64.b64encode(zlib.compress(b"[[1]]")).decode()),
        note("segments", base64.b64encode(zlib.compress(b"[]")[:-2]).decode()),
        note("segments", base64.b64encode(zlib.compress(b"[" + b" " * (2 << 20) + b"]")).decode()),
        note("settings", "[1]"),
        note("settings", "[" * 100_000),
        note("next_snapshots", "{"),
        note("earlier_settings", "[[1, [2]]]"),
    ],
)
def test_a_damaged_note_is_refused(row, monkeypatch):
    monkeypatch.setattr("batchproto.stream.checkpoint.MAX_HISTORY_BYTES", 1 << 20)
    loader = loader_of(numbers(100))
    with pytest.raises(CursorMismatch, match="damaged"):
        loader.load_state_dict({**loader.state_dict(), "history": [row]})
