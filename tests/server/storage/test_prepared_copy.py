"""A prepared copy in object storage."""

import pytest

from batchclient import LoaderError
from batchserver import LocalLoader
from batchserver.core.errors import BatchServerError
from support.preparing import prepare, with_copy
from support.s3 import s3_options
from support.toys import config_of, digests, lines_source, numbers


def test_the_block_order_reads_runs_and_a_cache_spares_the_second_epoch(s3, proxy, tmp_path):
    source = lines_source(tmp_path / "lines.jsonl", range(256))
    plain = config_of(numbers(source=source, payload=2000, order="block"))
    url = s3.folder()
    config = with_copy(plain, url, prepared_storage_options=s3_options(proxy.url), cache={"size": "5MB"})
    prepare(config, tmp_path)

    def data_requests():
        exchanges, proxy.exchanges = proxy.exchanges, []
        return [each.path for each in exchanges if each.method == "GET" and f"{url[-12:]}/data/" in each.path]

    with LocalLoader(plain, batch_size=32) as expected, LocalLoader(config, batch_size=32) as loader:
        data_requests()
        assert digests(loader) == digests(expected)
        paths = data_requests()
        assert 0 < len(paths) <= 256 // 6
        assert digests(loader) == digests(expected)
        assert not data_requests()

    s3.delete(f"s3:/{paths[0]}")
    with pytest.raises((BatchServerError, LoaderError), match="is missing; repair the prepared copy"):
        list(LocalLoader(config, batch_size=32))
    assert "(32 new)" in prepare(config, tmp_path)
