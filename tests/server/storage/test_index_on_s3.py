"""The index, and the sources that name single files, in object storage."""

import shutil

import pytest

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.index import Index
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from support.indexing import LINES, names, read_all, write_lines
from support.s3 import s3_options

FILES = 6
NAMES = [f"{file}:{line}" for file in range(FILES) for line in (1, 2)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def paths(tmp_path):
    return [write_lines(tmp_path / "data" / str(file), [{"n": 0}, {"n": 1}]) for file in range(FILES)]


def test_shares_join_into_a_snapshot_that_a_replica_loads_on_demand(s3, proxy, paths, cache, tmp_path):
    url, source = s3.folder(), JsonLines(path=paths)
    for share in range(2):
        Index(url, s3.options).build_share(source, LINES, share, 2)
    pin = Index(url, s3.options).ensure(source, LINES).fingerprint
    assert pin == Index(str(tmp_path / "local")).ensure(source, LINES).fingerprint
    assert Index(url, s3.options).verify(source, LINES) == []
    shutil.rmtree(cache)

    replica = Index(url, s3_options(proxy.url))
    snapshot = replica.ensure(JsonLines(path=paths, snapshot=pin), LINES)

    def tables_fetched():
        return len({exchange.path for exchange in proxy.exchanges if "/tables/" in exchange.path})

    assert tables_fetched() == 3  # to see that the data is mounted, and that the pin is this source's
    assert (names(snapshot), tables_fetched()) == (NAMES, FILES)
    assert {exchange.method for exchange in proxy.exchanges} <= {"GET", "HEAD"}
    proxy.exchanges.clear()
    assert names(replica.load(pin)) == NAMES
    assert not proxy.exchanges


def test_damaged_or_deleted_local_copies_are_fetched_again(s3, paths, cache):
    index = Index(s3.folder(), s3.options)
    snapshot = index.ensure(JsonLines(path=paths), LINES)
    assert names(snapshot) == NAMES
    for copy in [path for path in cache.rglob("*") if path.is_file()]:
        copy.write_bytes(copy.read_bytes()[:-1])
    assert names(index.load(snapshot.fingerprint)) == NAMES
    shutil.rmtree(cache)
    assert names(snapshot) == NAMES


def test_json_lines_and_their_exclusions(s3, paths, tmp_path):
    url = s3.folder(tmp_path / "data")
    s3.put(f"{url}/out.txt", b"0:2\r\n")
    keys = {"where": "n == 1", "exclude_file": f"{url}/out.txt", "storage_options": s3.options}
    snapshot, records = read_all(
        JsonLines(path=[f"{url}/{file}" for file in range(FILES)], **keys), tmp_path / "index", "json"
    )
    assert [(r.name, r.fields["json"]) for r in records] == [(f"{n}:2", b'{"n": 1}') for n in range(1, FILES)]
    assert read_all(JsonLines(path=paths, **keys), tmp_path / "index")[0].fingerprint == snapshot.fingerprint


def test_a_datalist(s3, tmp_path):
    url = s3.folder({"list.csv": b"a b+c.jpg,1\nd/%20#e.jpg,0\n", "a b+c.jpg": b"1", "d/%20#e.jpg": b"2"})
    source = DataList(root=url, list_file=f"{url}/list.csv", storage_options=s3.options)
    _, records = read_all(source, tmp_path / "index", "image", "cls")
    assert [r.fields for r in records] == [{"image": b"1", "cls": b"1"}, {"image": b"2", "cls": b"0"}]
    s3.delete(f"{url}/a b+c.jpg")
    with pytest.raises(SourceChanged, match=r"a b\+c\.jpg is missing"):
        read_all(source, tmp_path / "index", "image")
    elsewhere = DataList(root=s3.folder(), list_file=source.list_file, storage_options=s3.options)
    with pytest.raises(ConfigError, match="files are not there"):
        read_all(elsewhere, tmp_path / "index")
