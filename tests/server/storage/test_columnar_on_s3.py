"""Parquet and Arrow in object storage."""

import random

import pytest

from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.columnar.source import Arrow, Parquet
from support.columnar import images, write_arrow, write_parquet
from support.indexing import Asking
from support.s3 import s3_options

NEEDS = Needs(("image", "txt"))


@pytest.mark.parametrize("layout", ["4.6", "4.1 to 4.5", "arrow"])
def test_the_snapshot_is_that_of_the_disk_and_a_run_of_rows_is_one_request(s3, proxy, tmp_path, layout):
    chance = random.Random(0)
    contents = [chance.randbytes(40_000) for _ in range(40)]
    table = {"image": images(contents), "text": list(map(str, range(40)))}
    source_class = Arrow if layout == "arrow" else Parquet
    name = f"data/train-00000-of-00001{source_class.suffix}"
    if layout == "arrow":
        write_arrow(tmp_path / "set" / name, table)
    else:
        write_parquet(tmp_path / "set" / name, table, layout)
    url = s3.folder(tmp_path / "set")
    index = Index(str(tmp_path / "index"))
    source = source_class(files=url, storage_options=s3_options(proxy.url))
    snapshot = index.ensure(source, Asking(NEEDS))
    assert (
        snapshot.fingerprint == index.ensure(source_class(files=tmp_path / "set"), Asking(NEEDS)).fingerprint
    )

    proxy.exchanges.clear()
    records = source.read(snapshot.entries(range(15, 23)), NEEDS)
    assert [record.fields["image"] for record in records] == contents[15:23]
    [exchange] = proxy.exchanges
    assert layout == "4.1 to 4.5" or exchange.size < 1.01 * 8 * 40_000
    [record] = source.read(snapshot.entries([9]), Needs(json=True))
    assert record.metadata["json"] == {"text": "9"}

    for spelling in (f"{url}/{name}", f"{url}/{name}".replace("00000", "{00000..00000}", 1)):
        assert len(source_class(files=spelling, storage_options=s3.options).parts({})) == 1
