"""Parquet and Arrow in object storage."""

import random

import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.columnar.source import Arrow, Parquet
from support.columnar import images, write_arrow, write_parquet
from support.indexing import Asking, read_all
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


def test_a_folder_named_like_a_file(s3, tmp_path):
    """Spark writes such folders. They give the same snapshot as on disk."""
    for name in ("x.parquet/label=1/part-0.snappy.parquet", "y.parquet"):
        write_parquet(tmp_path / "set" / name, {"image": [name.encode()]})
    (tmp_path / "set" / "x.parquet" / "_SUCCESS").touch()
    url = s3.folder(tmp_path / "set")
    for names in (["x.parquet"], ["x.parquet/"], ["y.parquet"], ["x.parquet", "y.parquet"]):
        local = Parquet(files=[f"{tmp_path}/set/{name}" for name in names])
        remote = Parquet(files=[f"{url}/{name}" for name in names], storage_options=s3.options)
        expected, records = read_all(local, tmp_path / "index", "image")
        snapshot, found = read_all(remote, tmp_path / "remote index", "image")
        assert (snapshot.fingerprint, found) == (expected.fingerprint, records)
    with pytest.raises(ConfigError, match=r"z\.parquet does not exist"):
        Parquet(files=f"{url}/z.parquet", storage_options=s3.options).parts({})
