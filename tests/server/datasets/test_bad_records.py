import pytest

from batchclient import LoaderError
from batchserver import LocalLoader
from support.toys import config_of, indices, lines_source, numbers, visits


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
    with pytest.raises(LoaderError, match=r"26 bad records .* max_bad_share=0\.05"):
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
