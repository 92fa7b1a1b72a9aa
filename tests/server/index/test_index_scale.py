from batchserver.index import Index, building
from batchserver.index.stored.documents import Scan
from batchserver.index.stored.files import IndexFiles
from batchserver.sources.base import Part
from batchserver.sources.webdataset.source import WebDataset
from batchserver.storage.local import LocalStore
from support.indexing import LINES

SHARDS = 200_000


class ManyShards(WebDataset):
    def parts(self, known):
        return [Part(f"{number:06}.tar", 10**9, "0") for number in range(SHARDS)]


def test_startup_with_200_000_shards_reads_one_shards_table_at_most(tmp_path, monkeypatch):
    index = Index(str(tmp_path))
    with monkeypatch.context() as patch:
        scans = [Scan(f"{number:032x}", [(None, 10_000)], {}, {}) for number in range(SHARDS)]
        patch.setattr(building, "scan_parts", lambda *arguments: scans)
        pin = index.ensure(ManyShards(shards="shards"), LINES).fingerprint
    touched = []
    for owner, method in ((LocalStore, "url"), (IndexFiles, "open")):  # every access to a file passes one

        def watched(self, name, *, original=getattr(owner, method), **options):  # noqa: B008
            touched.append(name)
            return original(self, name, **options)

        monkeypatch.setattr(owner, method, watched)

    snapshots = [
        index.ensure(ManyShards(shards="shards", snapshot=s), LINES) for s in ("auto", "stored", pin)
    ]

    assert [len(snapshot) for snapshot in (*snapshots, index.load(pin))] == [2_000_000_000] * 4
    folders = [name.partition("/")[0] for name in set(touched)]
    # One table and one shard show that the pin is of this source.
    assert set(folders) - {"", "format"} == {"latest", "snapshots", "selections", "tables", "000000.tar"}
    assert folders.count("tables") == 1
    assert len(touched) < 50
