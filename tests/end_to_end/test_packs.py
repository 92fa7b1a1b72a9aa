"""Packs through loaders, a server and the commands. A record's tokens are 1 + its id modulo 9."""

import json
from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchclient import CursorMismatch, LoaderError, RemoteLoader
from batchserver import LocalLoader, cli
from batchserver.cli.outline import outline
from batchserver.config.files import load_config
from batchserver.core.errors import ConfigError
from support.servers import running_server, wait_until, write_config
from support.status import get, status_port
from support.toys import config_of, indices, lines_source, numbers, packed, visits

COUNT = 90
PACKS = 15
"""450 tokens, at 32 a pack."""


def tokens_of(index):
    return 1 + index % 9


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return lines_source(tmp_path_factory.mktemp("packs") / "lines.jsonl", range(COUNT), tokens_of)


def local(dataset, **options):
    return LocalLoader(config_of(dataset), batch_size=1, **options)


def packs_of(loader, steps=None):
    return [visits([batch]) for batch in islice(loader, steps)]


def mixture(source, folder, weight=3):
    other = lines_source(folder / "other.jsonl", range(900, 945), tokens_of)
    sources = {"a": {"weight": weight, "source": source}, "b": {"weight": 1, "source": other}}
    return {"type": "mixture", "sources": sources}


def test_lengths_count_packs_and_last_batch_counts_records(source):
    loader = local(packed(source))
    assert len(loader) == loader.num_samples == PACKS
    seen = []
    for position, batch in enumerate(loader):
        pack = batch["index"].tolist()
        info = loader.last_batch
        assert [row.tolist() for row in batch["row"]] == [[index] * tokens_of(index) for index in pack]
        assert info.size == info.num_real == len(set(info.names)) == len(pack)
        assert info.positions == [position] * len(pack)
        assert len(set(batch["draw"].tolist())) == len(pack), "each slot has draws of its own"
        seen += pack
    assert sorted(seen) == list(range(COUNT))
    assert loader.stats()["samples"] == COUNT


def test_without_mix_shapes_a_pack_is_one_bucket_stacked(source):
    shapes = Counter(batch["row"].shape for batch in local(packed(source, mix_shapes=False)))
    assert {shape: n for shape, n in shapes.items() if shape[1] in (3, 9)} == {
        (10, 3): 1,
        (3, 9): 3,
        (1, 9): 1,
    }


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 5), st.booleans())
def test_a_resume_on_any_world_size_continues_the_same_packs(source, before, steps, after, mix_shapes):
    dataset = packed(source, mix_shapes=mix_shapes, drop_last=False)
    unbroken = packs_of(local(dataset))
    first = local(dataset, rank=0, world_size=before)
    packs_of(first, steps)
    for rank in range(after):
        resumed = local(dataset, rank=rank, world_size=after)
        resumed.load_state_dict(first.state_dict())
        assert packs_of(resumed) == unbroken[before * steps + rank :: after]


def test_a_mixture_resumes_its_packs_on_another_world_size(source, tmp_path):
    def records(loader, steps):
        return [indices([batch]) for batch in islice(loader, steps)]

    dataset = packed(mixture(source, tmp_path))
    unbroken = records(local(dataset, endless=True), 36)
    first = local(dataset, endless=True, rank=0, world_size=2)
    records(first, 3)
    for rank in range(3):
        resumed = local(dataset, endless=True, rank=rank, world_size=3)
        resumed.load_state_dict(first.state_dict())
        assert records(resumed, 10) == unbroken[6 + rank :: 3]


def test_evaluation_is_fixed_and_pads_with_whole_packs(source):
    ranks = [local(packed(source, evaluation=True), rank=r, world_size=4, pad=True, seed=r) for r in range(4)]
    real = [i for rank in ranks for batch in rank if all(rank.last_batch.is_real) for i in indices([batch])]
    assert sorted(real) == list(range(COUNT))
    assert ranks[3].last_batch.num_real == 0
    first = packs_of(ranks[0])
    ranks[0].set_epoch(3)
    assert packs_of(ranks[0]) == first


def test_samples_per_epoch_and_global_batch_size_count_packs(source):
    whole = local(packed(source))
    passes = [indices([batch]) for _ in range(2) for batch in whole]
    cut = local(packed(source, samples_per_epoch=10))
    assert [indices([batch]) for _ in range(3) for batch in cut] == passes
    assert len(local(packed(source), global_batch_size=4)) == 12


def test_a_mixture_packs_each_source_alone_and_weighs_packs(source, tmp_path):
    loader = local(packed(mixture(source, tmp_path)), endless=True)
    packs = [indices([batch]) for batch in islice(loader, 64)]
    reweighted = local(packed(mixture(source, tmp_path, weight=1)), endless=True)
    reweighted.load_state_dict(loader.state_dict())
    packs += [indices([batch]) for batch in islice(reweighted, 64)]
    of_a = [pack for pack in packs if max(pack) < COUNT]
    assert len(of_a) == 48 + 32
    for start in range(0, 75, PACKS):
        assert sorted(index for pack in of_a[start : start + PACKS] for index in pack) == list(range(COUNT))
    assert all(min(pack) >= 900 for pack in packs if pack not in of_a)


def test_filters_the_cache_and_the_block_order(source):
    dataset = packed({**source, "where": "id < 45"}, order="block")
    plain = local(dataset)
    cached = local({**dataset, "cache": {"size": "1MB"}})
    for _ in range(2):
        packs = packs_of(cached)
        assert packs == packs_of(plain)
        assert sorted(index for pack in packs for index, _ in pack) == list(range(45))
    assert cached.stats()["cache_hits"] == 45


def test_a_substitute_has_the_bucket_and_the_slot_of_the_bad_record(source):
    bad = (0, 9, 18, 27, 8)
    loader = local(packed(source, bad=bad))
    for clean, mended in zip(packs_of(local(packed(source))), packs_of(loader), strict=True):
        for (index, draw), (stand_in, its_draw) in zip(clean, mended, strict=True):
            assert (tokens_of(stand_in), its_draw) == (tokens_of(index), draw)
            assert stand_in not in bad and (stand_in == index or index in bad)


def test_max_bad_share_counts_records(source):
    """One record in 45 is bad, which is two for 15 packs."""
    dataset = packed(source, bad=(0, 1))
    assert len(packs_of(local(dataset, endless=True, max_bad_share=0.06), 8 * PACKS)) == 8 * PACKS
    with pytest.raises(LoaderError, match="pass max_bad_share"):
        packs_of(local(dataset, endless=True, max_bad_share=0.01), 8 * PACKS)


@pytest.mark.parametrize("is_mixture", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": 33}, "the order was .*tokens=32.* and is now .*tokens=33"),
        ({"extra_tokens": 1}, "the pipeline counts their tokens differently"),
    ],
)
def test_a_cursor_does_not_fit_other_packs(source, tmp_path, is_mixture, change, message):
    source = mixture(source, tmp_path) if is_mixture else source
    before = local(packed(source))
    packs_of(before, 2)
    after = local(packed(source, **change))
    for on_mismatch in ("raise", "finish_epoch"):
        with pytest.raises(CursorMismatch, match=message):
            after.load_state_dict(before.state_dict(), on_mismatch)
    after.load_state_dict(before.state_dict(), "next_epoch")
    next(iter(after))
    assert (after.last_batch.epoch, after.last_batch.offset) == (1, 0)


def test_an_epoch_is_finished_on_its_own_packs_after_the_data_has_grown(tmp_path):
    dataset = packed(lines_source(tmp_path / "lines.jsonl", range(COUNT), tokens_of))
    before = local(dataset)
    packs_of(before, 4)
    state = before.state_dict()
    rest = packs_of(before)
    lines_source(
        tmp_path / "lines.jsonl", range(100), lambda index: tokens_of(index) if index < COUNT else 20
    )
    after = local(dataset, on_mismatch="finish_epoch")
    after.load_state_dict(state)
    assert packs_of(after) == rest
    assert sorted(indices(after)) == list(range(100))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"packing": 32}, "packing: must be a mapping"),
        ({"packing": {"tokens": 0}}, "packing.tokens"),
        ({"packing": {"tokens": 8}}, r"bucket 9 \(with .* and 9 more\): a sample has 9 tokens"),
        ({"order": {"same_bucket_per_step": True}}, "remove order.same_bucket_per_step"),
        (numbers(bucketed=True), "`bucket_tokens`"),
        ({"pipeline": {"type": "support.toys:Packed", "extra_tokens": -1}}, "bucket 1 .*returned 0"),
        (
            {"source": None, "pipeline": {"type": "support.toys:Packed", "count": 5}},
            "the pipeline gives none",
        ),
        ({"pipeline": {"type": "sdxl", "aspect_buckets": {"resolution": 256}}}, "remove mix_shapes"),
    ],
)
def test_refused_at_startup(source, keys, message):
    with pytest.raises(ConfigError, match=message):
        len(local({**packed(source), **keys}))


def test_too_few_packs_for_a_step(source):
    with pytest.raises(LoaderError, match=r"has 15 packs, too few .* packing\.tokens"):
        len(local(packed(source), rank=0, world_size=16))


def test_check_preview_and_replay(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    file = write_config(config_of(packed(source)), tmp_path)

    def output(*words):
        assert cli.main([words[0], "--config", str(file), *map(str, words[1:])]) == 0
        return capsys.readouterr().out

    loader = LocalLoader(load_config(file), batch_size=1)
    batches = list(loader)
    sizes = [len(batch["index"]) for batch in batches]
    report = output("check")
    assert f"packs: 15, 93.8% full; 6.0 samples in each ({min(sizes)} to {max(sizes)})" in report
    assert f"row[0]: torch.int32 [{len(batches[0]['row'][0])}]" in report
    longest = max(batches, key=lambda batch: len(batch["row"]))["row"]
    summary = f"row: list of {max(sizes)}, from torch.int32 [{len(longest[0])}] to [{len(longest[-1])}]"
    assert list(outline({"row": longest})) == [summary]
    assert json.loads(output("check", "--json"))["datasets"]["train"]["packs"][""]["fill"] == 450 / 480
    assert f"batch of {sizes[2]}" in output("preview", "--step", 2, "--output", tmp_path / "sheet.png")
    (tmp_path / "cursor.json").write_text(json.dumps(loader.state_dict()))
    output("replay", "--cursor", tmp_path / "cursor.json", "--step", 7, "--output", tmp_path / "batch.pt")
    torch.testing.assert_close(torch.load(tmp_path / "batch.pt"), batches[7])


@pytest.fixture(scope="module")
def server(source, tmp_path_factory):
    """A batch may have 1 MB, and the longest pack has ten samples."""
    datasets = {
        "train": packed(source, mix_shapes=False, payload=90_000),
        "heavy": packed(source, mix_shapes=False, payload=110_000),
        "mixed": packed(source),
    }
    config = {"server": {"memory": "3MB", "status_port": 0}, "datasets": datasets}
    with running_server(config, tmp_path_factory.mktemp("server")) as running:
        yield running


def test_a_server_gives_the_same_packs_to_loaders_and_to_its_page(server, source):
    def sheet():
        answer = get(status_port(server), "/sheet.json?dataset=train&step=0")
        return answer.status == 200 and json.loads(answer.text)

    with RemoteLoader(server.address, batch_size=1) as loader:
        packs = packs_of(loader)
    assert packs == packs_of(local(packed(source, mix_shapes=False)))
    assert len(wait_until(sheet)["cells"]) == len(packs[0])


@pytest.mark.parametrize(
    ("dataset", "batch_size", "message"),
    [
        ("train", 4, "a batch is one pack; pass batch_size=1, not 4"),
        ("heavy", 1, r"the heaviest pack needs about 1\.1 MB.*lower packing\.tokens"),
    ],
)
def test_refused_as_a_loader_connects(server, dataset, batch_size, message):
    loader = RemoteLoader(server.address, dataset, batch_size=batch_size)
    with loader, pytest.raises(LoaderError, match=message):
        len(loader)
