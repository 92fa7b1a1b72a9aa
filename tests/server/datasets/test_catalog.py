"""Data that changes under a run."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from batchproto import batch_pb2 as pb
from batchproto.stream.addresses import step_address
from batchserver.config.files import load_config
from batchserver.datasets import Catalog, NotServed, OtherSignature, index_dataset
from batchserver.datasets import catalog as catalog_module
from batchserver.datasets.opening import open_index
from support.observing import Recorder

PIPELINE = {"type": "support.odd_pipelines:Labelled"}


def folder(root, *names, **keys):
    """Each file is as long as its name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return {"type": "image_folder", "root": str(root), **keys}


def mixture(**sources):
    return {"type": "mixture", "sources": {n: {"weight": 1, "source": s} for n, s in sources.items()}}


@pytest.fixture
def start(tmp_path):
    """Does what a server does at its start, with these sources for its datasets."""

    def start(only=None, keys=(), **sources):
        datasets = {name: {"source": s, "pipeline": PIPELINE, **dict(keys)} for name, s in sources.items()}
        config = load_config({"server": {"index_dir": tmp_path / "index"}, "datasets": datasets})
        index = open_index(config.server)
        names = [only] if only else sources
        return Catalog(config, index, {name: index_dataset(config.dataset(name), index) for name in names})

    return start


def describe(catalog, like=None, dataset="train"):
    snapshots = {source.name: source.fingerprint for source in like.sources} if like else {}
    request = pb.DescribeRequest(dataset=dataset, shuffle=False, batch_size=100, world_size=1)
    request.snapshots.update(snapshots)
    return catalog.describe(request)


def labels(catalog, description):
    dataset = catalog.find("train", description.signature)
    built = dataset.build(dataset.fetch(step_address(description, 0)))
    return dict(zip(map(bytes.decode, built.header.names), built.batch["label"].tolist(), strict=True))


@pytest.mark.parametrize("keys", [{}, {"cache": {"size": "1MB"}}])
def test_a_job_keeps_its_snapshot_and_is_told_how_to_keep_its_labels(start, tmp_path, keys):
    before = describe(start(train=folder(tmp_path / "d", "cat/1.jpg", "no/1.jpg")))
    source = folder(tmp_path / "d", "ant/1.jpg", "cat/2.jpg")
    catalog = start(train=source, keys=keys)
    with pytest.raises(OtherSignature):
        catalog.find("train", before.signature)

    new = describe(catalog)
    old = describe(catalog, before)
    assert old.signature == before.signature != new.signature and not new.relabelling
    for _ in range(2):
        assert labels(catalog, old) == {"cat/1.jpg": 0, "no/1.jpg": 1}
        assert labels(catalog, new) == {"ant/1.jpg": 0, "cat/1.jpg": 1, "cat/2.jpg": 1, "no/1.jpg": 2}
    assert "'cat' from 0 to 1" in old.relabelling

    advice = yaml.safe_load(old.relabelling[old.relabelling.index("classes: [") :])
    assert advice == {"classes": ["cat", "no", "ant"]}
    catalog = start(train=source | advice)
    assert labels(catalog, describe(catalog)) == {
        "cat/1.jpg": 0,
        "cat/2.jpg": 0,
        "no/1.jpg": 1,
        "ant/1.jpg": 2,
    }
    assert describe(catalog, before).signature == before.signature
    assert not describe(catalog, before).relabelling


def test_a_takedown_takes_effect_and_another_datasets_snapshot_is_not_served(start, tmp_path):
    train = folder(tmp_path / "train", "cat/1.jpg", "cat/2.jpg")
    validation = folder(tmp_path / "val", "cat/300.jpg")
    catalog = start(train=train, validation=validation)
    before = describe(catalog)
    with pytest.raises(NotServed):
        describe(catalog, describe(catalog, dataset="validation"))
    with pytest.raises(NotServed, match="other filters, exclusions"):
        describe(start(train=train | {"exclude": ["cat/2.jpg"]}), before)
    for fingerprint in ("", "../format", "é" * 5000):
        with pytest.raises(NotServed):
            describe(catalog, pb.Description(sources=[pb.SourceDescription(fingerprint=fingerprint)]))
    shutil.rmtree(tmp_path / "index")
    with pytest.raises(NotServed, match="index_dir"):
        describe(start(train=folder(tmp_path / "train", "cat/3.jpg")), before)


def test_each_source_of_a_mixture_keeps_its_own_snapshot(start, tmp_path):
    a = folder(tmp_path / "a", "cat/1.jpg")
    b = folder(tmp_path / "b", "cat/22.jpg")
    before = describe(start(train=mixture(a=a, b=b)))
    folder(tmp_path / "b", "cat/333.jpg")
    catalog = start(train=mixture(a=a, b=b))
    assert labels(catalog, describe(catalog, before)) == {"a:cat/1.jpg": 0, "b:cat/22.jpg": 0}
    assert describe(catalog, before).signature == before.signature
    assert [source.name for source in describe(start(train=mixture(b=b)), before).sources] == ["b"]


def test_few_snapshots_stay_open_and_all_are_served(start, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog_module, "MAX_OPEN_ON_OTHER_SNAPSHOTS", 1)
    monkeypatch.setattr(catalog_module, "MAX_SIGNATURES", 2)
    earlier = [describe(start(train=folder(tmp_path / "d", f"cat/{n}.jpg"))) for n in range(3)]
    catalog = start(train=folder(tmp_path / "d", "cat/3.jpg"))
    oldest, second, third = (describe(catalog, each) for each in earlier)
    held = catalog.find("train", third.signature)
    assert len(labels(catalog, second)) == 2
    assert catalog.find("train", third.signature) is not held
    with pytest.raises(OtherSignature):
        labels(catalog, oldest)
    assert len(labels(catalog, describe(catalog, oldest))) == 1


def test_ranks_that_ask_at_once_share_one_opening(start, tmp_path):
    before = describe(start(train=folder(tmp_path / "d", "cat/1.jpg")))
    catalog = start(train=folder(tmp_path / "d", "cat/2.jpg"))
    wanted = {"": before.sources[0].fingerprint}
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: catalog.on_snapshots("train", wanted), range(32)))) == 1


def test_one_list_over_other_files_has_another_spot_check(start, tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg 0\n")
    descriptions = []
    for root, content in (("one", "x"), ("same", "x"), ("other", "xy")):
        (tmp_path / root).mkdir()
        (tmp_path / root / "a.jpg").write_text(content)
        source = {"type": "datalist", "root": str(tmp_path / root), "list_file": str(tmp_path / "list.txt")}
        descriptions.append(describe(start(train=source)))
    one, same, other = (description.sources[0].spot_check for description in descriptions)
    assert one == same != other and len({description.signature for description in descriptions}) == 1


def test_a_denied_record_is_counted_and_never_read_and_reads_are_named(start, tmp_path):
    source = folder(tmp_path / "d", "cat/1.jpg", "cat/2.jpg", "cat/3.jpg")
    catalog = start(train=mixture(a=source), keys={"deny": ["a:cat/2.jpg"]})
    (tmp_path / "d/cat/2.jpg").unlink()
    description = describe(catalog)
    dataset = catalog.find("train")
    observer = Recorder()
    fetched = dataset.fetch(step_address(description, 0), observer=observer)
    assert description.denied == 1
    assert observer.events == ["reading", "lookup", "file a:cat/1.jpg", "file a:cat/3.jpg", "has read"]
    built = dataset.build(fetched, observer)
    (substitution,) = built.header.substitutions
    assert substitution.denied
    reads = [event for event in observer.events if not event.startswith(("computing", "collating"))]
    assert reads[-4:] == ["reading", "lookup", f"file {substitution.replacement.decode()}", "has read"]
