"""Folders, zips and tables give the same snapshot and bytes from S3 as from disk."""

import random

import pytest

from batchserver.core.records import Needs
from batchserver.sources.folders.folder import Folder
from batchserver.sources.tables.table import Table
from support.indexing import BySize, png, served, write_files, write_zip
from support.s3 import s3_options

SELECTOR = BySize(Needs(("image", "cls"), image_size=True))
FILES = {f"{'ab'[n % 2]}/{n:02}.png": png(4) + random.Random(n).randbytes(40_000) for n in range(40)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = "".join(f"{name},{'ab'.index(name[0])}\n" for name in [*FILES, "a/gone.png"])
    write_files(folder / "loose", FILES | {"metadata.csv": f"file_name,label\n{rows}"})
    write_zip(folder / "all.zip", dict(sorted(FILES.items())))
    return folder


@pytest.fixture(scope="module")
def url(s3, data):
    return s3.folder(data)


@pytest.mark.parametrize(
    ("kind", "key", "path"),
    [(Folder, "root", "loose"), (Folder, "root", "all.zip"), (Table, "files", "loose/metadata.csv")],
)
def test_s3_equals_disk(data, url, proxy, tmp_path, kind, key, path):
    remote = kind.parse({key: f"{url}/{path}", "storage_options": s3_options(proxy.url)}, "source")
    snapshot, records = served(remote, SELECTOR, tmp_path / "remote")
    on_disk, _ = served(kind.parse({key: f"{data}/{path}"}, "source"), SELECTOR, tmp_path / "local")
    assert snapshot.fingerprint == on_disk.fingerprint
    assert {record.name[:4]: record.fields["image"] for record in records} == {
        name[:4]: content for name, content in FILES.items()
    }

    proxy.exchanges.clear()
    remote.read(snapshot.entries(range(4, 12)), SELECTOR.needs())
    assert len(proxy.exchanges) == (1 if path.endswith(".zip") else 8)
    assert sum(exchange.size for exchange in proxy.exchanges) < 1.01 * 8 * len(FILES["a/00.png"])
