"""Object storage that fails, is set up wrongly, or is not S3."""

import base64
import json
import random
import socket
import threading
import traceback

import pytest

from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.storage import open_store
from batchserver.storage.base import Span
from support.s3 import ACCESS_KEY, REGION, SECRET_KEY, Proxy, s3_options
from support.shards import tar_source

DATA = random.Random(0).randbytes(200_000)
FAULTS = ["short", "stall", "silent", "reset", 500, 503, 429]


@pytest.fixture(scope="module")
def folder(s3):
    return s3.folder({"a": DATA})


def impatient(folder, proxy, **options):
    return open_store(folder, s3_options(proxy.url, read_timeout="0.25", **options))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried(folder, proxy, fault):
    proxy.faults += [fault, fault]
    assert impatient(folder, proxy).read([Span("a", 5, 150_000)])[0] == DATA[5:150_005]
    assert not proxy.faults


@pytest.mark.parametrize("fault", ["short", "silent", 503])
def test_every_operation_is_retried(s3, proxy, fault):
    url = s3.folder({"a": DATA})
    store = impatient(url, proxy)
    operations = [
        (lambda: store.read([Span("a")])[0], DATA),
        (lambda: store.stat("a").size, len(DATA)),
        (lambda: [info.name for info in store.list()], ["a"]),
        (lambda: [info.name for info in store.list(recursive=True)], ["a"]),
        (lambda: store.write("b", iter([DATA[:999], b"!"])) or s3.get(f"{url}/b"), DATA[:999] + b"!"),
    ]
    for operation, expected in operations:
        proxy.faults.append(fault)
        assert operation() == expected
        assert not proxy.faults


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("short", "the answer ended early"),
        ("stall", "it did not answer in time"),
        ("silent", "it did not answer in time"),
        (503, "the server answered 503"),
    ],
)
@pytest.mark.timeout(30)
def test_a_lasting_fault_ends_in_an_error(folder, proxy, fault, cause):
    proxy.lasting_fault = fault
    with pytest.raises(ReadError, match=f"cannot read {folder}/a: {cause}.*tried for"):
        impatient(folder, proxy, retry_seconds="0.3").read([Span("a", 0, 1000), Span("a", 2000, 1000)])


def test_a_server_that_is_down():
    with socket.socket() as bound:  # holds the port, and does not listen
        bound.bind(("127.0.0.1", 0))
        options = s3_options(f"http://127.0.0.1:{bound.getsockname()[1]}", retry_seconds="0.1")
        with pytest.raises(ReadError, match="s3://data/a: the connection was refused"):
            open_store("s3://data", options).stat("a")


def test_spans_are_fetched_together(folder, proxy):
    proxy.gate = threading.Barrier(32, timeout=20)
    spans = [Span("a", start, 10) for start in range(32)]
    pieces = open_store(folder, s3_options(proxy.url, retry_seconds="0")).read(spans)
    assert list(pieces) == [DATA[start : start + 10] for start in range(32)]


def test_wrong_credentials_fail_at_once_and_are_not_shown(folder, proxy):
    store = open_store(folder, s3_options(proxy.url, secret_access_key="wrong-secret"))
    operations = [lambda: store.read([Span("a")]), lambda: store.stat("a"), lambda: list(store.list())]
    for count, operation in enumerate([*operations, lambda: store.write("b", [b""])], 1):
        with pytest.raises(ReadError, match=r"403 Forbidden.*check the credentials") as raised:
            operation()
        assert len(proxy.exchanges) == count
        shown = "".join(traceback.format_exception(raised.value)) + repr(vars(store))
        assert "wrong-secret" not in shown
        assert ACCESS_KEY not in shown


def test_a_bucket_in_another_region_fails_at_once(folder, proxy):
    proxy.lasting_fault = 301  # without a `Location`, as S3 answers
    with pytest.raises(ReadError, match="another region"):
        impatient(folder, proxy, retry_seconds="1").stat("a")
    assert len(proxy.exchanges) == 1


def test_the_option_names_of_fsspec_and_of_the_environment(s3, folder):
    endpoint = s3.options["endpoint"]
    for options in (
        {"endpoint_url": endpoint, "key": ACCESS_KEY, "secret": SECRET_KEY, "region_name": REGION},
        {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY},
    ):
        assert open_store(folder.replace("s3:", "S3:") + "/", options).stat("a").size == len(DATA)


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("s3://data", {"regoin": "x"}, "regoin"),
        ("s3://data", {"retry_seconds": "soon"}, "retry_seconds must be a number"),
        ("s3://data", {"read_timeout": "soon"}, "read_timeout"),
        ("s3://data", {"endpoint_url": "http://127.0.0.1"}, "endpoint"),
        ("s3://data", {"client_kwargs": {"secret": SECRET_KEY}}, "client_kwargs must be one value"),
        ("s3://", {}, "names no bucket"),
        ("hdfs://data", {}, "hdfs:// is not supported"),
        (f"s3://me:{SECRET_KEY}@data/x", {}, "s3://data/x: a URL cannot hold a password"),
    ],
)
def test_mistakes_are_named_before_any_request(web, url, options, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        open_store(url, s3_options(web.url, **options))
    assert SECRET_KEY not in str(raised.value)
    assert not web.authorizations


def test_options_left_empty_are_unset(s3, folder):
    options = {**s3.options, "session_token": "", "proxy_url": None, "allow_http": True}
    assert open_store(folder, options).stat("a").size == len(DATA)


def test_an_endpoint_needs_its_scheme(web):
    with pytest.raises(ConfigError, match="endpoint must be a URL that starts with"):
        open_store("s3://data", s3_options(web.url.removeprefix("http://")))


def test_options_take_yaml_values_and_stay_out_of_sight(web):
    source = tar_source("s3://data", storage_options=s3_options(web.url, allow_http=True, retry_seconds=5))
    assert source.storage_options == s3_options(web.url, allow_http="true", retry_seconds="5")
    assert SECRET_KEY not in repr(source) + json.dumps(source.location())
    with pytest.raises(ConfigError, match="client_kwargs must be one value") as raised:
        tar_source("s3://data", storage_options={"client_kwargs": s3_options(web.url)})
    assert SECRET_KEY not in str(raised.value)


def provider(name, endpoint):
    """The URL of the folder `data/in`, its options, and how its requests are authorised."""
    if name == "gcs":
        account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
        return "gs://data/in", {"service_account_key": json.dumps({**account, "gcs_base_url": endpoint})}, ""
    if name == "azure":
        key = base64.b64encode(SECRET_KEY.encode()).decode()
        options = {"endpoint": endpoint, "account_name": "dummy", "account_key": key}
        return "az://data/in", options, "SharedKey dummy:"
    return f"{endpoint}/data/in", {"authorization": "Bearer dummy"}, "Bearer dummy"


@pytest.mark.parametrize("name", ["gcs", "azure", "http"])
def test_other_providers_read_ranges(web, name):
    (web.folder / "data/in").mkdir(parents=True)
    (web.folder / "data/in/a b").write_bytes(DATA)
    with Proxy(web.server_port) as proxy:
        url, options, authorization = provider(name, proxy.url)
        store = open_store(url, {**options, "allow_http": "true"})
        proxy.faults += ["short", 500]
        assert list(store.read([Span("a b", 10, 100, len(DATA)), Span("a b")])) == [DATA[10:110], DATA]
        assert store.stat("a b").size == len(DATA)
        assert store.stat("gone") is None
        with pytest.raises(SourceChanged, match="a b has 200000 bytes"):
            store.read([Span("a b", 300_000, 10, 400_000)])
    assert all((sent or "").startswith(authorization) for sent in web.authorizations)


def test_what_a_web_server_cannot_do(web):
    (web.folder / "a").write_bytes(DATA)
    web.answers_ranges = False
    store = open_store(web.url, {"retry_seconds": "1"})
    with pytest.raises(ConfigError, match="range requests"):
        store.read([Span("a", 1, 2)])
    with pytest.raises(ConfigError, match="cannot list"):
        list(store.list())
    with pytest.raises(ConfigError, match=f"{web.url}/a: a URL cannot hold a password or a query"):
        open_store(f"{web.url}/a?signature=secret")
