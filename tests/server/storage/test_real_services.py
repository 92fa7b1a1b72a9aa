"""Long listings, slow links, throttling, narrow rights, and credentials from more than one place."""

import base64
import os
import random
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest

from batchserver.core.errors import ConfigError, ReadError
from batchserver.storage import open_store
from batchserver.storage.base import Span
from support.indexing import read_all
from support.s3 import ACCESS_KEY, REGION, SECRET_KEY, Answer, Proxy, s3_options
from support.shards import keys_and_fields, numbered_samples, tar_source, write_shard


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def mock():
    """A service that has nothing behind it: a test gives every answer."""
    with Proxy(None) as mock:
        mock.lasting_fault = 404
        yield mock


def listing_page(keys, next_token=None):
    objects = "".join(
        f"<Contents><Key>{key}</Key><Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        for key in keys
    )
    more = f"<NextContinuationToken>{next_token}</NextContinuationToken>" if next_token else ""
    return Answer(200, body=f"<ListBucketResult>{objects}{more}</ListBucketResult>".encode())


def s3_error(status, code):
    return Answer(status, body=f"<Error><Code>{code}</Code></Error>".encode())


def query(path, name):
    return parse_qs(urlsplit(path).query).get(name, [None])[0]


@pytest.mark.parametrize("recursive", [False, True])
def test_a_failed_page_is_asked_for_again_and_no_other(mock, recursive):
    pages = [listing_page([f"in/{n}"], n + 1 if n < 5 else None) for n in range(6)]
    mock.faults += [*pages[:4], 503, *pages[4:]]
    store = open_store("s3://data/in", s3_options(mock.url))
    assert [info.name for info in store.list(recursive=recursive)] == list("012345")
    assert [query(one.path, "continuation-token") for one in mock.exchanges] == [None, *"123445"]


def test_the_time_for_retries_counts_from_the_first_failure(mock):
    mock.delay = 0.2
    mock.faults += [s3_error(400, "RequestTimeout"), listing_page(["a"])]
    store = open_store("s3://data", s3_options(mock.url, retry_seconds=0.1))
    assert [info.name for info in store.list()] == ["a"]


def test_a_failed_part_is_sent_again_and_no_other(s3, proxy):
    failures = {"2": [503]}
    proxy.choose_fault = lambda _, path: (failures.get(query(path, "partNumber")) or [None]).pop()
    url = s3.folder()
    data = random.Random(0).randbytes(11 << 20)
    open_store(url, s3_options(proxy.url)).write("a", [data])
    assert s3.get(f"{url}/a") == data
    assert sorted(query(one.path, "partNumber") for one in proxy.exchanges if one.method == "PUT") == [
        *"1223"
    ]


def test_a_slow_steady_upload_outlasts_read_timeout(s3, proxy):
    proxy.upload_rate = 2_000_000
    url = s3.folder()
    open_store(url, s3_options(proxy.url, read_timeout=0.1, retry_seconds=0)).write("a", [bytes(1_000_000)])
    assert s3.get(f"{url}/a") == bytes(1_000_000)


def test_request_timeout_is_retried_and_not_blamed_on_credentials(s3, proxy):
    url = s3.folder()
    proxy.faults.append(s3_error(400, "RequestTimeout"))
    open_store(url, s3_options(proxy.url)).write("a", [b"whole"])
    assert s3.get(f"{url}/a") == b"whole"
    proxy.lasting_fault = s3_error(400, "RequestTimeout")
    with pytest.raises(ReadError, match=r"\(RequestTimeout\) \(tried for .*check the service"):
        open_store(url, s3_options(proxy.url, retry_seconds=0.1)).write("a", [b""])


def test_a_throttled_read_is_retried_with_no_other_request(s3, proxy):
    store = open_store(s3.folder({"a": b"data"}), s3_options(proxy.url))
    proxy.faults += [Answer(429, (("Retry-After", "1"),))] * 2
    assert store.read([Span("a")])[0] == b"data"
    assert [one.method for one in proxy.exchanges] == ["GET"] * 3


def test_throttling_does_not_outlast_retry_seconds(mock):
    mock.lasting_fault = Answer(503, (("Retry-After", "86400"),))
    with pytest.raises(ReadError, match=r"503.*raise retry_seconds"):
        open_store("s3://data", s3_options(mock.url, retry_seconds=0.2)).stat("a")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"])
def test_an_explicit_endpoint_wins(mock, web, monkeypatch, variable):
    monkeypatch.setenv(variable, web.url)
    assert open_store("s3://data", s3_options(mock.url)).stat("a") is None
    assert (len(mock.exchanges), web.authorizations) == (1, [])


@pytest.mark.parametrize(
    ("ambient_key", "options", "sent"),
    [
        ("another-key", {}, None),
        ("another-key", {"session_token": "explicit"}, "explicit"),
        (ACCESS_KEY, {}, "ambient"),
    ],
)
def test_a_session_token_goes_only_with_its_own_keys(mock, monkeypatch, ambient_key, options, sent):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ambient_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "ambient")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    open_store(f"s3://{ambient_key}", s3_options(mock.url, **options)).stat("a")
    (exchange,) = mock.exchanges
    assert f"Credential={ACCESS_KEY}/" in exchange.headers["authorization"]
    assert exchange.headers.get("x-amz-security-token") == sent


def test_an_ambient_azure_token_stays_home(mock, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_TOKEN", "ambient")
    key = base64.b64encode(SECRET_KEY.encode()).decode()
    open_store("az://data", {"endpoint": mock.url, "account_name": "dummy", "account_key": key}).stat("a")
    assert mock.exchanges[0].headers["authorization"].startswith("SharedKey dummy:")


def test_a_variable_that_cannot_be_outranked_is_refused(mock, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "ambient")
    with pytest.raises(
        ConfigError, match="GOOGLE_BEARER_TOKEN would be used in place of `service_account_key`"
    ):
        open_store("gs://data", {"base_url": mock.url, "service_account_key": "{}"})


@pytest.mark.parametrize("answers", [[], [Answer(200, body=b"token")]], ids=["no service", "no role"])
def test_a_machine_without_a_role_is_not_missing_data(mock, answers):
    store = open_store("s3://data", {"endpoint": mock.url, "metadata_endpoint": mock.url, "region": REGION})
    for operation in (lambda: store.stat("a"), lambda: store.read([Span("a")]), lambda: list(store.list())):
        mock.faults += answers
        with pytest.raises(ReadError, match=r"no credentials were found.*skip_signature"):
            operation()
    assert all(one.path.startswith("/latest/") for one in mock.exchanges)


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        (s3_error(403, "AccessDenied"), "403 Forbidden"),
        (listing_page(["in//stray"]), "the key 'in//stray' in it is not a valid path; rename"),
    ],
    ids=["no right to list", "a key with two slashes"],
)
def test_named_shards_need_no_listing(s3, proxy, tmp_path, listing, complaint):
    for number in range(6):
        write_shard(tmp_path / f"in/{number}.tar", numbered_samples(1, number))
    url = s3.folder(tmp_path / "in")
    proxy.choose_fault = lambda _, path: listing if query(path, "list-type") else None
    options = s3_options(proxy.url)
    _, records = read_all(tar_source(f"{url}/{{0..5}}.tar", storage_options=options), tmp_path, "bin", "txt")
    assert keys_and_fields(records) == numbered_samples(6)
    with pytest.raises(ReadError, match=complaint):
        tar_source(f"{url}/*.tar", storage_options=options).parts({})


def test_a_long_range_of_missing_shards_is_given_up_early(web):
    with pytest.raises(ConfigError, match=r"/0\.tar does not exist \(nor do at least"):
        tar_source(f"{web.url}/{{0..99999}}.tar").parts({})
    assert len(web.authorizations) < 1000


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_network_threads_follow_the_cpu_quota(mock):
    script = f"""
import pathlib
from batchserver.storage import clients, open_store
clients.usable_cores = lambda: 1  # as under a quota of one CPU, which a test cannot set
open_store("s3://data", {s3_options(mock.url)!r}).stat("a")
print(sum(path.read_text().startswith("tokio") for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    environment = {name: value for name, value in os.environ.items() if name != "TOKIO_WORKER_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"
