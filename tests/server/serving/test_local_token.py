"""A default server serves its own user, with no setup, and nobody else."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from batchclient import LoaderError, LoaderTimeout, RemoteLoader
from batchproto.tokens import local_token_folders, local_token_name, read_local_token
from batchserver import LocalLoader
from batchserver.core.errors import ConfigError
from batchserver.serving.supervisor.registration import register_token
from support.calls import local_token
from support.ports import free_port
from support.servers import environment, run_command, running_server, wait_until
from support.status import status_password, status_port
from support.tcp_proxy import Proxy
from support.toys import config_of, digests, numbers

CONFIG = config_of(numbers(24))
NOBODY = 65534
AS_ANOTHER_USER = f"""
import encodings.idna, http.client, json, os, sys
import batchclient.network.in_trainer
from batchclient import LoaderError, RemoteLoader

address, status_port, token_file, token = json.load(sys.stdin)

def batches(**options):
    try:
        with RemoteLoader(address, batch_size=4, **options) as loader:
            return len(list(loader))
    except LoaderError as error:
        return repr(error)

# That user may be unable to read this Python, so all is imported first, and no receiver is started.
batchclient.remote.can_start_receiver = lambda: False
seen = dict(owner=batches())
os.setgroups([])
os.setgid({NOBODY})
os.setuid({NOBODY})
page = http.client.HTTPConnection("127.0.0.1", status_port)
page.request("GET", "/status.json")
answer = page.getresponse()
seen.update(other=batches(), invited=batches(token=token), page=[answer.status, answer.read().decode()])
seen.update(readable=[os.access(path, os.R_OK) for path in (os.environ["XDG_STATE_HOME"], token_file)])
json.dump(seen, sys.stdout)
"""


@pytest.fixture(scope="module", autouse=True)
def state_home():
    """Everyone may read it, unlike pytest's folders."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o755)
        patch.setenv("XDG_STATE_HOME", folder)
        yield Path(folder)


@pytest.fixture(scope="module")
def server(state_home, tmp_path_factory):
    config = {**CONFIG, "server": {"status_port": 0}}
    open_umask = ["sh", "-c", 'umask 0 && exec "$@"', "sh"]
    with running_server(config, tmp_path_factory.mktemp("default"), prefix=open_umask) as server:
        yield server
        assert status_password(server) not in server.log


@pytest.fixture(scope="module")
def expected():
    return digests(LocalLoader(CONFIG, batch_size=4))


def token_file(address):
    return local_token_folders()[0] / local_token_name(address)


def served(servers, **options):
    with RemoteLoader(servers, batch_size=4, **options) as loader:
        return digests(loader)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0", "[::ffff:127.0.0.1]"])
def test_its_user_needs_no_setup_under_any_name_of_the_address(server, expected, host, caplog):
    if "::" in host:
        require_ipv6()
    assert served(f"{host}:{server.port}") == expected
    assert not caplog.messages


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused_on_both_ports_until_given_the_token(server):
    facts = [server.address, status_port(server), str(token_file(server.address)), status_password(server)]
    result = subprocess.run(
        [sys.executable, "-c", AS_ANOTHER_USER],
        input=json.dumps(facts),
        env=environment(),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert seen["readable"] == [True, False]
    assert seen["owner"] == seen["invited"] == 6
    assert seen["other"].startswith("LoaderError") and "only the user who started it" in seen["other"]
    assert seen["page"][0] == 401
    assert "BATCHSERVER_TOKEN" in seen["other"] and "BATCHSERVER_TOKEN" in seen["page"][1]


def test_an_explicit_token_wins_and_a_tunnel_needs_one(server, expected):
    with pytest.raises(LoaderError, match=r"the token is wrong.*if they are given no other"):
        served(server.address, token="another")
    with Proxy(server.port) as tunnel:
        token_file(tunnel.address).unlink()
        with pytest.raises(LoaderError, match=r"needs a token.*through a tunnel.*BATCHSERVER_TOKEN"):
            served(tunnel.address)
        assert served(tunnel.address, token=local_token(server.address)) == expected


def test_a_second_server_on_the_port_leaves_the_token_alone(server, expected):
    result = run_command("--config", server.config_file, "--port", server.port)
    assert result.returncode == 1 and "is in use" in result.stderr
    assert served(server.address) == expected


def test_a_loader_waits_for_its_server_and_follows_a_restart_past_a_stale_token(tmp_path, expected):
    port = free_port()
    address = f"127.0.0.1:{port}"
    with RemoteLoader(address, batch_size=4, prefetch=1) as loader, ThreadPoolExecutor(1) as pool:
        batches = iter(loader)
        first = pool.submit(lambda: next(batches))
        wait_until(lambda: loader.stats().get("servers", {}).get(address, {}).get("last_failure"))
        with running_server(CONFIG, tmp_path, port=port):
            seen = digests([first.result()])
        stale = local_token(address)
        assert stale
        rest = pool.submit(lambda: [next(batches) for _ in expected[1:]])
        with running_server(CONFIG, tmp_path, port=port) as second:
            assert seen + digests(rest.result()) == expected
            assert local_token(address) != stale
            with pytest.raises(LoaderError, match="the token is wrong"):
                served(address, token=stale)
            second.process.send_signal(signal.SIGINT)
            second.process.wait(60)
    assert not token_file(address).exists()


def require_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")


def test_two_servers_that_differ_only_in_their_loopback_address_both_serve(server, expected, tmp_path):
    require_ipv6()
    with running_server(CONFIG, tmp_path, port=server.port, arguments=["--host", "::1"]) as other:
        assert local_token(other.address) != local_token(server.address)
        assert served(other.address) == expected
        with RemoteLoader([server.address, other.address], batch_size=4) as loader:

            def both_have_served():
                loader.set_epoch(0)
                assert digests(loader) == expected
                return all(each["batches"] for each in loader.stats()["servers"].values())

            wait_until(both_have_served)


def test_a_port_that_accepts_and_closes_is_waited_for():
    """A tunnel does that until its server starts, and so does a server that wants TLS."""
    with Proxy(free_port()) as tunnel, pytest.raises(LoaderTimeout):
        served(tunnel.address, timeout=1)


def test_a_folder_that_others_can_use_is_passed_over(tmp_path, monkeypatch):
    shared, own = folders = [tmp_path / "shared", tmp_path / "own"]
    monkeypatch.setattr("batchserver.serving.supervisor.registration.local_token_folders", lambda: folders)
    name = local_token_name("127.0.0.1:1")
    shared.mkdir()
    shared.chmod(0o777)
    registration = register_token("ours", "127.0.0.1:1")
    (shared / name).write_text("theirs")
    assert registration.path == own / name and read_local_token(name, folders) == "ours"
    registration.withdraw()
    own.chmod(0o750)
    with pytest.raises(ConfigError, match=r"other users have access.*set XDG_STATE_HOME"):
        register_token("ours", "127.0.0.1:1")


def test_the_newest_of_several_token_files_counts(tmp_path):
    for age, name in enumerate(["new", "old"]):
        (tmp_path / name).mkdir(0o700)
        (tmp_path / name / "file").write_text(name)
        os.utime(tmp_path / name / "file", (1000 - age, 1000 - age))
    for order in (["new", "old"], ["old", "missing", "new"]):
        assert read_local_token("file", [tmp_path / name for name in order]) == "new"
