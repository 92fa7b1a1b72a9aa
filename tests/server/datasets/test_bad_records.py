import itertools

import pytest

from batchclient import LoaderError
from batchserver import LocalLoader
from support.toys import config_of, indices, lines_source, numbers, packed, visits


def loader_of(dataset, **options):
    return LocalLoader(config_of(dataset), **{"batch_size": 5, "shuffle": False, **options})


def test_a_bad_record_is_replaced_whatever_the_batch_size_and_nothing_else_moves(caplog):
    loader = loader_of(numbers(20, bad=[7]))
    reports = [(batch, loader.last_batch) for batch in loader]
    seen, healthy = visits(batch for batch, _ in reports), visits(loader_of(numbers(20)))
    assert seen[:7] + seen[8:] == healthy[:7] + healthy[8:] and seen[7][0] != 7
    assert seen == visits(loader_of(numbers(20, bad=[7]), batch_size=2))
    (substitution,) = [each for _, info in reports for each in info.substitutions]
    assert vars(substitution) == {"name": "7", "replacement": str(seen[7][0]), "reason": "it is noise"}
    assert reports[1][1].names[2] == substitution.replacement
    caplog.clear()
    list(loader)
    assert not caplog.text and loader.stats()["bad_records"] == 2


def test_a_substitute_comes_from_the_same_bucket(tmp_path):
    source = lines_source(tmp_path / "a.jsonl", range(60))
    for batch in loader_of(numbers(source=source, bucketed=True, bad=list(range(12))), shuffle=True):
        assert len({index % 3 for index in indices([batch])}) == 1 and min(indices([batch])) >= 12


def test_deny_replaces_a_record_without_touching_it_or_the_cursor():
    denying = loader_of(numbers(20, raises=[7], deny=["7"]), max_bad_share=0)
    denying.load_state_dict(loader_of(numbers(20)).state_dict())
    assert visits(denying) == visits(loader_of(numbers(20, bad=[7])))


@pytest.mark.parametrize("keys", [{"on_error": "raise"}, {"evaluation": True}])
def test_some_datasets_never_substitute(keys):
    loader = loader_of(numbers(20, bad=[7], **keys))
    with pytest.raises(LoaderError, match="record 7 is bad: it is noise"):
        list(loader)
    assert loader.state_dict()["position"] == 5


def test_too_many_bad_records_end_the_stream():
    dataset = numbers(1000, bad=list(range(0, 1000, 10)))
    with pytest.raises(LoaderError, match=r"bad records .* max_bad_share=0\.05"):
        list(loader_of(dataset))
    assert len(indices(loader_of(dataset, max_bad_share=0.2))) == 1000
    with pytest.raises(LoaderError, match="32 substitutes in a row"):
        list(loader_of(numbers(5, bad=list(range(5)))))


def test_a_storage_failure_or_a_bug_is_no_bad_record(tmp_path):
    with pytest.raises(LoaderError, match="the disk is away"):
        list(loader_of(numbers(20, outage_file=tmp_path)))
    with pytest.raises(LoaderError, match=r"(?s)record 3 raised KeyError.*toys\.py.*in prepare") as error:
        list(loader_of(numbers(20, raises=[3])))
    assert isinstance(error.value.__cause__, KeyError)


def batches_of(loader, steps):
    """The indices, positions and replaced records of each batch."""
    return [
        (batch["index"].tolist(), loader.last_batch.positions, loader.last_batch.substitutions)
        for batch in itertools.islice(loader, steps)
    ]


@pytest.mark.parametrize(("shuffle", "is_denied"), [(True, False), (False, False), (False, True)])
def test_a_bucket_without_a_good_record_gives_way_to_another_batch(tmp_path, shuffle, is_denied):
    """The lone record fills whole batches of 32, which is more than 5% of the first 500 samples."""
    source = lines_source(tmp_path / "a.jsonl", range(65), lambda number: number and 1 + number % 2)
    clean = loader_of(numbers(source=source, bucketed=True), shuffle=False, batch_size=1)
    next(iter(clean))
    keys = {"deny": clean.last_batch.names} if is_denied else {"bad": [0]}
    options = {"batch_size": 32, "shuffle": shuffle, "endless": True}
    healthy = batches_of(loader_of(numbers(source=source, bucketed=True), **options), 70)
    dataset = numbers(source=source, bucketed=True, **keys)
    mended = batches_of(loader_of(dataset, **options), 70)

    affected = [step for step, (records, _, _) in enumerate(healthy) if 0 in records]
    assert affected and all(mended[step] == healthy[step] for step in range(70) if step not in affected)
    for step in affected:
        records, positions, substitutions = mended[step]
        assert 0 not in records and len({record % 2 for record in records}) == 1
        assert positions == healthy[step][1] and len(substitutions) == len(records)
    later = loader_of(dataset, **options)
    later.skip(affected[-1])
    assert batches_of(later, 1) == [mended[affected[-1]]]


def test_ranks_that_share_a_bucket_move_to_the_same_other_one(tmp_path):
    source = lines_source(tmp_path / "a.jsonl", range(24), lambda number: number % 6)
    dataset = numbers(source=source, bucketed=True, bad=[0, 6, 12, 18], order={"same_bucket_per_step": True})
    options = {"batch_size": 2, "shuffle": True, "endless": True, "world_size": 2}
    ranks = [indices(itertools.islice(loader_of(dataset, rank=rank, **options), 30)) for rank in range(2)]
    assert [index % 6 for index in ranks[0]] == [index % 6 for index in ranks[1]]
    assert {index % 6 for index in ranks[0]} == {1, 2, 3, 4, 5}


def test_the_only_good_record_of_a_bucket_is_still_served(tmp_path):
    source = lines_source(tmp_path / "a.jsonl", range(300), lambda number: int(number >= 100))
    loader = loader_of(numbers(source=source, bucketed=True, bad=list(range(1, 100))), max_bad_share=0.5)
    assert indices(itertools.islice(loader, 1)) == [0] * 5


@pytest.mark.parametrize("mix_shapes", [False, True])
def test_a_pack_stays_within_its_tokens_without_a_bucket_that_is_all_bad(tmp_path, mix_shapes):
    tokens = [31, 3, *[8] * 60]
    source = lines_source(tmp_path / "a.jsonl", range(62), tokens.__getitem__)
    dataset = packed(source, mix_shapes=mix_shapes, bad=[0, 1])
    loader = loader_of(dataset, batch_size=1, shuffle=True)
    packs = [indices([batch]) for batch in loader]
    assert len(packs) == len(loader) and {index for pack in packs for index in pack} == set(range(2, 62))
    assert all(0 < sum(tokens[index] for index in pack) <= 32 for pack in packs)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_mixture_goes_on_without_a_source_that_is_all_bad(tmp_path, batch_size):
    sources = {
        "good": {"weight": 49, "source": lines_source(tmp_path / "good.jsonl", range(1, 100))},
        "ruined": {"weight": 1, "source": lines_source(tmp_path / "ruined.jsonl", [0])},
    }
    dataset = numbers(source={"type": "mixture", "sources": sources}, bad=[0])
    loader = loader_of(dataset, batch_size=batch_size, shuffle=True, endless=True)
    seen = indices(itertools.islice(loader, 400 // batch_size))
    assert len(seen) == 400 and 0 not in seen and loader.stats()["bad_records"]


@pytest.mark.parametrize("keys", [{"shuffle": False}, {"order": {"type": "block", "run": 200}}])
def test_a_cluster_of_bad_records_within_the_limit_ends_nothing(keys):
    dataset = numbers(2000, bad=list(range(90)), **keys)
    for seed in range(3):
        assert len(indices(loader_of(dataset, batch_size=50, shuffle=None, seed=seed))) == 2000


def test_a_large_dataset_that_is_half_bad_is_given_up_early():
    loader = loader_of(numbers(20_000, bad=list(range(0, 20_000, 2))), shuffle=True)
    with pytest.raises(LoaderError, match="max_bad_share"):
        list(loader)
    assert loader.stats()["samples"] < 500
