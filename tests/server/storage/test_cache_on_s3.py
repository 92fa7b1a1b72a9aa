"""ETags decide whether a cache entry is current, and whether a running server may read an object."""

import pytest

from batchclient import LoaderError
from support.changing import config_for, levels_and_hits, levels_in, loader_of, write_source
from support.s3 import s3_options

OLD = [10, 20, 30, 40]
NEW = [10, 20, 40, 30]


def uploaded(s3, proxy, kind, folder):
    source = write_source(kind, folder, OLD)
    url = s3.folder(folder)
    source = {key: value.replace(str(folder), url) for key, value in source.items()}
    return url, {**source, "storage_options": s3_options(proxy.url)}


def upload_new(s3, url, kind, folder):
    write_source(kind, folder, NEW)
    for path in [*folder.glob("0.*"), *folder.glob("a/[23].bmp")]:
        s3.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())


@pytest.mark.parametrize(("kind", "hits"), [("folder", 2), ("datalist", 2), ("tar", 0)])
def test_an_entry_is_replaced_when_its_etag_changes(s3, proxy, tmp_path, kind, hits):
    url, source = uploaded(s3, proxy, kind, tmp_path / "data")
    config = config_for(source, cache={"size": "1MB", "dir": str(tmp_path / "cache")})
    levels_and_hits(config)
    with loader_of(config) as loader:
        len(loader)
        proxy.exchanges.clear()
        assert [levels_in(loader) for _ in range(2)] == [OLD] * 2
    # A list of files is the one source here whose files are not listed at startup.
    assert len(proxy.exchanges) == (4 if kind == "datalist" else 0)
    upload_new(s3, url, kind, tmp_path / "data")
    assert levels_and_hits(config) == (NEW, hits)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet"])
def test_another_etag_under_a_server_fails_the_request(s3, proxy, tmp_path, kind):
    url, source = uploaded(s3, proxy, kind, tmp_path / "data")
    with loader_of(config_for(source)) as loader:
        len(loader)
        upload_new(s3, url, kind, tmp_path / "data")
        with pytest.raises(LoaderError, match=rf"0\.{kind} has"):
            levels_in(loader)
