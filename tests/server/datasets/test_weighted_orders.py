"""`order.weights`, `order.balance` and `order.repeats`."""

import json
import math
import os
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchclient import CursorMismatch, LoaderError
from batchserver import LocalLoader, Needs, Pipeline
from batchserver.core.draws import Draws, mix
from batchserver.core.errors import ConfigError
from batchserver.datasets.orders import BucketRanges, Permutation
from batchserver.datasets.weighted.orders import Weighted, WeightedBuckets, Weights
from support.preparing import run
from support.ranks import assert_resumes, ranks_of, take
from support.shards import write_shard
from support.toys import config_of, files_source, indices, numbers, packed

COUNT = 48
WEIGHTS = [(0, 0.3, 1, 2.5, 0.1, 7, 1)[index % 7] for index in range(COUNT)]
EXPECTED = np.array(WEIGHTS) * COUNT / sum(WEIGHTS)
BY_WEIGHT = {"weights": "w"}


def lines(path, weights=WEIGHTS, first=0):
    rows = [{"id": first + i, "bucket": 1 + i % 3, "w": w, "kind": i < 8} for i, w in enumerate(weights)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"type": "jsonl", "path": str(path)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return lines(tmp_path_factory.mktemp("weights") / "a.jsonl")


@pytest.fixture(scope="module")
def mixture(source, tmp_path_factory):
    other = lines(tmp_path_factory.mktemp("weights") / "b.jsonl", [1, 3] * 12, first=100)
    sources = {"a": {"weight": 2, "source": source}, "b": {"weight": 1, "source": other}}
    return {"type": "mixture", "sources": sources}


def local(dataset, batch_size=4, **options):
    return LocalLoader(config_of(dataset), batch_size=batch_size, **options)


def weights_of(values, sizes=None):
    return Weights(np.cumsum([0, *values]) / max(values), sizes and BucketRanges(sizes))


def counts_in_passes(order, passes):
    records = [order.records((0, number), range(order.length)) for number in range(passes)]
    return np.array([np.bincount(each, minlength=COUNT) for each in records])


@pytest.mark.parametrize("run", [1, 4])
def test_each_count_is_its_expectation_rounded_up_or_down_without_bias(run):
    counts = counts_in_passes(Weighted(weights_of(WEIGHTS), run), 500)
    assert ((np.floor(EXPECTED) <= counts) & (counts <= np.ceil(EXPECTED))).all()
    assert np.abs(counts.mean(axis=0) - EXPECTED).max() < 0.08


def test_buckets_keep_the_expectations():
    order = WeightedBuckets(weights_of(WEIGHTS, [1, 2, 30, 15]), 8, 1)
    counts = counts_in_passes(order, 300)
    assert not counts[:, EXPECTED == 0].any()
    assert np.abs(counts.mean(axis=0) - EXPECTED).max() < 0.3
    batches = np.reshape(order.records((0,), range(COUNT)), (-1, 8))
    assert (np.ptp(np.digitize(batches, [1, 3, 33]), axis=1) == 0).all()


def test_the_rounding_of_small_buckets_is_measured_and_reported(source, tmp_path):
    order = WeightedBuckets(weights_of(WEIGHTS, [1, 2, 30, 15]), 8, 1)
    excess = np.add.reduceat(counts_in_passes(order, 300) - EXPECTED, [0, 1, 3, 33], axis=1).clip(0)
    assert order.expected_excess == pytest.approx(excess.sum(axis=1).mean(), rel=0.1)
    config = config_of(numbers(source=source, order=BY_WEIGHT, bucketed=True))
    for batch_size, is_reported in ((1, False), (24, True)):
        status, said = run("check", config, tmp_path, "--batch-size", batch_size)
        assert status == 0
        assert ("to other buckets than the weights ask for" in " ".join(said.split())) == is_reported


def test_the_order_is_as_the_manual_describes_it():
    key = (42, "order", "", 0)
    seed = Draws(*key, 0, "allot").bits()
    weights = [1, 0, 3, 1, 8, 2, 1]
    before = [Fraction(7 * sum(weights[:index]), 16) for index in range(8)]

    def slots(start, end, count):
        if end - start == 1:
            return [start] * count
        middle = (start + end) // 2
        (left, a), (right, b) = (
            divmod(before[j] - before[i], 1) for i, j in ((start, middle), (middle, end))
        )
        if count - left - right == 1:
            left += (mix(mix(middle) ^ seed) >> 11) / 2**53 < (
                a / (a + b) if a + b < 1 else (1 - b) / (2 - a - b)
            )
        elif count - left - right == 2:
            left += 1
        return slots(start, middle, left) + slots(middle, end, count - left)

    expected = [slots(0, 7, 7)[Permutation(7, 1, key)[position]] for position in range(7)]
    assert Weighted(weights_of(weights), 1).records(key, range(7)) == expected


def datasets(source, mixture, order):
    """Each dataset, with a world size and a batch size before and after a resume."""
    return {
        "plain": (numbers(source=source, order=order), (2, 2), (3, 4)),
        "block": (numbers(source=source, order=order | {"type": "block", "run": 2}), (2, 2), (1, 6)),
        "cut": (numbers(source=source, order=order, samples_per_epoch=36), (2, 2), (3, 4)),
        "cached": (numbers(source=source, order=order, cache={"size": "4MB"}), (2, 2), (1, 3)),
        "buckets": (numbers(source=source, order=order, bucketed=True), (1, 4), (3, 4)),
        "mixture": (numbers(source=mixture, order=order), (2, 2), (3, 4)),
        "mixed buckets": (numbers(source=mixture, order=order, bucketed=True), (1, 4), (3, 4)),
        "packs": (packed(source, 8, order=order, samples_per_epoch=12), (2, 1), (3, 1)),
        "mixed packs": (packed(mixture, 8, order=order, samples_per_epoch=12), (2, 1), (3, 1)),
    }


PINS = {
    "weights": {
        "plain": [2, 33, 26, 12, 15, 40, 26, 19, 12, 34, 19, 3, 47, 10],
        "block": [20, 24, 40, 40, 31, 31, 2, 3, 16, 17, 5, 5, 3, 5],
        "buckets": [19, 10, 40, 31, 17, 47, 38, 23, 5, 20, 26, 44, 9, 33],
        "mixture": [17, 111, 12, 106, 12, 47, 117, 20, 26, 19, 5, 46, 123, 40],
        "packs": [17, 40, 26, 40, 12, 16, 19, 40, 3, 12, 5, 26, 27, 33],
    },
    "balance": {
        "plain": [0, 24, 14, 3, 4, 35, 8, 6, 4, 26, 6, 0, 47, 2],
        "block": [6, 7, 32, 33, 16, 18, 0, 0, 4, 5, 1, 1, 0, 1],
        "buckets": [31, 1, 16, 7, 32, 2, 20, 2, 5, 26, 44, 5, 0, 33],
        "mixture": [5, 107, 4, 104, 3, 42, 115, 6, 7, 6, 1, 40, 121, 30],
        "packs": [41, 1, 28, 3, 7, 18, 0, 15, 2, 20, 45, 3, 5, 32],
    },
    "repeats": {
        "plain": [0, 0, 0, 33, 33, 33, 26, 26, 26, 10, 10, 10, 13, 13],
        "block": [20, 20, 20, 21, 21, 21, 38, 38, 38, 39, 39, 39, 28, 28],
        "buckets": [40, 40, 40, 1, 1, 1, 28, 28, 28, 19, 19, 19, 41, 41],
        "mixture": [15, 15, 15, 111, 111, 111, 12, 12, 12, 106, 106, 106, 9, 9],
        "packs": [38, 8, 13, 38, 8, 13, 38, 8, 13, 5, 7, 34, 3, 5],
    },
}
"""Stored cursors depend on these. To change an order, add a version beside it."""


@pytest.mark.parametrize("key", ["weights", "balance", "repeats"])
def test_the_orders_are_pinned(source, mixture, key):
    order = {key: {"weights": "w", "balance": "kind", "repeats": 3}[key]}
    got = {
        name: [index for index, _ in take(ranks_of(dataset, *sizes, seed=42), 8)][:14]
        for name, (dataset, sizes, _) in datasets(source, mixture, order).items()
        if name in ("plain", "block", "buckets", "mixture", "packs")
    }
    assert got == PINS[key]


@pytest.mark.parametrize("name", datasets({}, {}, {}))
def test_a_run_resumes_on_another_world_size(source, mixture, name):
    dataset, before, after = datasets(source, mixture, {"weights": "w", "repeats": 2})[name]
    assert_resumes(dataset, before, after, positions=84, stop=12)


@pytest.mark.parametrize("mix_shapes", [False, True])
def test_packs_keep_the_counts(source, mix_shapes):
    loader = local(packed(source, 12, mix_shapes, order=BY_WEIGHT), 1)
    counts = np.array([np.bincount(indices(loader), minlength=COUNT) for _ in range(30)])
    assert ((np.floor(EXPECTED) <= counts) & (counts <= np.ceil(EXPECTED))).all()
    assert np.abs(counts.mean(axis=0) - EXPECTED).max() < 0.35


@pytest.mark.parametrize("name", ["plain", "buckets", "mixture", "mixed buckets"])
def test_repeats_come_in_a_row_with_other_draws_and_keep_the_length(source, mixture, name):
    dataset, _, _ = datasets(source, mixture, {"repeats": 3})[name]
    loader, plain = local(dataset), local(dataset | {"order": {}})
    assert len(loader) == len(plain)
    visits = take([loader], len(loader))
    assert [index for index, _ in visits] == np.repeat(indices(plain), 3)[: len(visits)].tolist()
    assert len(set(visits)) == len(visits)


def test_a_mixture_with_repeats_skips_nothing_when_its_weights_change(mixture):
    first = local(numbers(source=mixture, order={"repeats": 3}))
    seen = take([first], 6)
    sources = {name: member | {"weight": 1} for name, member in mixture["sources"].items()}
    changed = numbers(source=mixture | {"sources": sources}, order={"repeats": 3})
    seen += take(ranks_of(changed, 1, 4, first.state_dict()), 6)
    of_a = [index for index, _ in seen[::3] if index < 100]
    assert of_a == [index for index in indices(local(numbers(source=mixture))) if index < 100][: len(of_a)]


class Names(Pipeline):
    def needs(self):
        return Needs()

    def prepare(self, record):
        return {"name": record.name}


def every_source(folder):
    """Sources of eight records, whose last two have three times the weight and a class of their own."""
    w, cls = [1] * 6 + [3] * 2, [0] * 6 + [1] * 2
    samples = [
        (f"{n}", {"cls": b"%d\n" % cls[n], "json": json.dumps({"score": {"w": w[n]}}).encode()})
        for n in range(8)
    ]
    for number in range(2):
        write_shard(folder / f"{number}.tar", samples[4 * number : 4 * number + 4])
    pq.write_table(pa.table({"w": np.float32(w), "label": cls}), folder / "rows.parquet")
    (folder / "rows.csv").write_text(
        "file_name,w,label\n" + "".join(f"images/c{cls[n]}/{n}.png,{w[n]},c{cls[n]}\n" for n in range(8))
    )
    for n in range(8):
        files_source(folder / "one", 1)
        (folder / "images" / f"c{cls[n]}").mkdir(parents=True, exist_ok=True)
        (folder / "one/class-0/0.png").rename(folder / "images" / f"c{cls[n]}" / f"{n}.png")
        (folder / "images" / f"c{cls[n]}" / f"{n}.json").write_text(json.dumps({"w": w[n]}))
    return [
        ({"type": "webdataset", "shards": f"{folder}/*.tar"}, {"weights": "score.w", "balance": "cls"}),
        ({"type": "parquet", "files": f"{folder}/rows.parquet"}, {"weights": "w", "balance": "label"}),
        ({"type": "table", "files": f"{folder}/rows.csv"}, {"weights": "w", "balance": "label"}),
        ({"type": "folder", "root": f"{folder}/images"}, {"weights": "w", "balance": "cls"}),
        ({"type": "image_folder", "root": f"{folder}/images"}, {"balance": "cls"}),
    ]


def test_every_kind_of_source_gives_its_fields(tmp_path):
    for source, fields in every_source(tmp_path):
        dataset = {"source": source, "pipeline": {"type": f"{__name__}:Names"}}
        names = next(iter(local(dataset, 8, shuffle=False)))["name"]
        for key, field in fields.items():
            counts = Counter(next(iter(local(dataset | {"order": {key: field}}, 8)))["name"])
            assert [counts[name] for name in names[6:]] == [2, 2], (source, key)


@pytest.mark.parametrize("value", [-1, None, math.nan, math.inf, "heavy", [1]])
def test_an_unusable_weight_is_refused_by_the_records_name(tmp_path, value):
    source = lines(tmp_path / "a.jsonl", [1, 1, value, 1])
    with pytest.raises(ConfigError, match=r"order.weights: in record \S*[23], w is"):
        len(local(numbers(source=source, order=BY_WEIGHT)))
    assert len(local(numbers(source=source | {"where": "id != 2"}, order=BY_WEIGHT), 3)) == 1


def test_new_weights_make_a_cursor_mismatch_unless_they_give_the_same_order(tmp_path):
    def loader(weights):
        shard = write_shard(tmp_path / "a.tar", [(f"{n}", {"w": b"%d" % w}) for n, w in enumerate(weights)])
        os.utime(shard, (1, sum(weights) + weights[-1]))
        source = {"type": "webdataset", "shards": str(shard)}
        return local({"source": source, "pipeline": {"type": f"{__name__}:Names"}, "order": BY_WEIGHT})

    state = loader([1, 2, 3, 4]).state_dict()
    loader([2, 4, 6, 8]).load_state_dict(state)
    with pytest.raises(CursorMismatch, match="other weights"):
        loader([1, 2, 4, 3]).load_state_dict(state)


def test_a_bad_record_is_never_replaced_by_one_of_weight_0(source):
    loader = local(numbers(source=source, order=BY_WEIGHT, bad=list(range(5, COUNT, 7))), max_bad_share=1)
    assert not {index % 7 for index in indices(loader) + indices(loader)} & {0, 5}


def test_combinations_without_meaning_are_refused(source, tmp_path):
    for keys, message in [
        ({"order": {"weights": "w", "balance": "kind"}}, "keep one"),
        ({"order": {"repeats": 2}, "evaluation": True}, "each record once"),
        ({"order": BY_WEIGHT, "shuffle": False}, "shuffled order"),
        ({"order": BY_WEIGHT, "source": None, "count": 4}, "no source"),
        ({"order": BY_WEIGHT, "source": lines(tmp_path / "a.jsonl", [0, 0])}, "0 in every record"),
        ({"order": {"balance": "absent"}}, "absent is missing"),
    ]:
        with pytest.raises(ConfigError, match=message):
            len(local(numbers(**{"source": source} | keys)))
    with pytest.raises(LoaderError, match="needs shuffling"):
        len(local(numbers(source=source, order=BY_WEIGHT), shuffle=False))
