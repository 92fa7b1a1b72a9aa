"""A join whose table and index are in object storage."""

import pickle

from batchserver.config.schema import WeightedSource
from batchserver.core.records import Needs
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Index
from batchserver.index.scanning.scanner import Scanner
from batchserver.sources.tables.table import Table
from support.indexing import Asking, all_entries, write_files


def test_ids_and_a_joined_table_in_a_bucket(s3, tmp_path):
    files = {"ids.csv": "id\n7\n", "images/0007.jpg": "pixels", "new.csv": "key,text\n0007,new\n"}
    url = s3.folder(write_files(tmp_path / "data", files))
    keys = {"files": f"{url}/ids.csv", "root": f"{url}/images", "path_columns": "id"}
    join = {"files": f"{url}/new.csv", "by": "key"}
    source = Table.parse(keys | {"join": join, "storage_options": s3.options}, "source")
    index, selector = Index(f"{url}/index", s3.options), Asking(Needs(("image", "txt")))
    snapshot = index.reopen(index.ensure(source, selector).reference)
    [record] = StoredRecords(WeightedSource("", source), snapshot).read(
        all_entries(snapshot), selector.needs()
    )
    assert record.fields == {"image": b"pixels", "txt": b"new"}

    # Large sources are scanned in child processes.
    scanner = Scanner(snapshot.files, source, selector).joined(snapshot.joins).variant(reuses=False)
    part, table = snapshot.manifest.part(0)
    assert scanner.scan(part).table == pickle.loads(pickle.dumps(scanner)).scan(part).table == table
