"""The status port follows the RPCs' trust rule."""

import base64
import contextlib
import socket
import ssl

import pytest

from batchserver.status.web import MAX_CONNECTIONS
from support.certificates import Authority
from support.servers import run_command, running_server, wait_until, write_config
from support.status import get, status_port
from support.toys import config_of, numbers

TOKEN = "open:sesame"
GUARDED = ["/", "/page.js", "/metrics", "/status.json", "/sheet.json?dataset=train"]


@contextlib.contextmanager
def serving(folder, **keys):
    with running_server({"server": {"status_port": 0, **keys}, **config_of(numbers(8))}, folder) as server:
        yield server, status_port(server)


def statuses(port, **options):
    """A sheet that is not built yet is 202, which counts as 200."""
    return {200 if (code := get(port, path, **options).status) == 202 else code for path in GUARDED}


def basic(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


def tls_client(authority, pair=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(authority.path)
    if pair:
        context.load_cert_chain(*pair)
    return context


@pytest.fixture(scope="module")
def open_port(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("open")) as (_, port):
        yield port


def test_by_default_the_password_is_in_the_file_that_the_log_names(open_port):
    assert statuses(open_port) == {200}
    assert statuses(open_port, token="") == statuses(open_port, token="guess") == {401}
    assert "BATCHSERVER_TOKEN" in get(open_port, "/", token="").text
    assert get(open_port, "/readyz", token="").status == 200


def test_bad_requests_get_a_hint(open_port):
    for query in ("", "dataset=other", "dataset=train&step=-1", f"dataset=train&step={'9' * 5000}"):
        assert get(open_port, f"/sheet.json?{query}").status == 400
    assert get(open_port, "/../web.py")[:2] == (404, "try / or /metrics\n")


def test_idle_connections_do_not_keep_a_probe_out(open_port):
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", open_port), 10))
            for _ in range(MAX_CONNECTIONS + 1)
        ]
        assert get(open_port, "/readyz").status == 200
        assert idle[0].recv(1) == b""


def test_a_status_port_in_use_is_one_line(open_port, tmp_path):
    config = write_config(config_of(numbers(8)), tmp_path)
    result = run_command("--config", config, "--port", 0, f"server.status_port={open_port}")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "server.status_port" in result.stderr


def test_a_token_over_tls_and_no_secret_in_any_answer_or_log(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("pool.test", "127.0.0.1")
    tls = tls_client(authority)
    with serving(tmp_path, token=TOKEN, tls={"cert": cert, "key": key}) as (server, port):
        assert statuses(port, tls=tls, token=TOKEN) == {200}
        assert statuses(port, tls=tls, Authorization=basic(f"anyone:{TOKEN}"), Host="pool.test") == {200}
        for wrong in ("", "Bearer wrong-sesame", basic(f"{TOKEN}:"), "Basic !é", f"Digest {TOKEN}"):
            assert statuses(port, tls=tls, Authorization=wrong) == {401}
        refusal = get(port, f"/metrics?token={TOKEN}", tls=tls)
        assert refusal.status == 401 and refusal.headers["WWW-Authenticate"].startswith("Basic")
        assert [get(port, probe, tls=tls)[:2] for probe in ("/livez", "/readyz")] == [(200, "ok\n")] * 2
        assert statuses(port, token=TOKEN) == {400} and "https://" in get(port, "/readyz").text

        wait_until(lambda: get(port, GUARDED[-1], TOKEN, tls).status == 200)
        shown = [server.log, refusal.text, *(get(port, path, TOKEN, tls).text for path in GUARDED)]
        for secret in ("sesame", key.read_text().splitlines()[1]):
            assert not any(secret in text for text in shown)
        assert "Traceback" not in server.log


def test_mutual_tls_guards_all_but_the_probes(tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    cert, key = ours.issue("pool.test", "127.0.0.1")
    with serving(tmp_path, tls={"cert": cert, "key": key, "client_ca": ours.path}) as (_, port):
        assert statuses(port, tls=tls_client(ours)) == {403}
        assert get(port, "/readyz", tls=tls_client(ours)).status == 200
        with pytest.raises(OSError):
            get(port, "/metrics", tls=tls_client(ours, theirs.issue("stranger")))
        assert statuses(port, tls=tls_client(ours, ours.issue("prometheus"))) == {200}
