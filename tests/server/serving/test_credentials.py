"""`batchserver credentials`, and the rules for addresses beyond loopback."""

import ipaddress
import pickle
import shutil
import socket
import ssl

import psutil
import pytest

from batchclient import LoaderError, LoaderTimeout, RemoteLoader, Tls
from batchclient.network.credentials import Certificates
from batchclient.network.settings import ChannelOptions
from batchserver import LocalLoader
from batchserver.config.schema import ServerSettings
from batchserver.core.errors import ConfigError
from batchserver.serving.security import Security
from support.servers import receivers, run_command, running_server
from support.status import get, status_port
from support.toys import config_of, digests, numbers

CONFIG = config_of(numbers(8))
SHARES_RECEIVER = False


@pytest.fixture(scope="module")
def host():
    """An address of this machine that is not loopback."""
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_loopback:
                return entry.address
    pytest.skip("this machine has no address beyond loopback")


def new_credentials(folder):
    result = run_command("credentials", folder, umask=0)
    assert result.returncode == 0 and f"export BATCHSERVER_CREDENTIALS={folder}" in result.stdout
    assert not any(secret in result.stdout + result.stderr for secret in secrets_in(folder))
    return folder


def secrets_in(folder):
    return [(folder / "token").read_text().strip(), (folder / "tls.key").read_text().splitlines()[1]]


def copy_of(folder, target, *names):
    target.mkdir()
    for name in names:
        shutil.copy(folder / name, target)
    return target


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return new_credentials(tmp_path_factory.mktemp("ours") / "new/folder")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return new_credentials(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="module")
def server(host, ours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    env = {"BATCHSERVER_CREDENTIALS": str(copy_of(ours, folder / "its", "tls.crt", "tls.key", "token"))}
    arguments = ["--host", host, "server.status_port=0"]
    with running_server(CONFIG, folder, arguments=arguments, env=env) as server:
        yield server
        assert not any(text in server.log for text in [*secrets_in(ours), "Traceback", "Handshake failed"])


def served(address, **options):
    with RemoteLoader(address, batch_size=4, **options) as loader:
        return digests(loader)


def refusal(address, **options):
    with pytest.raises(LoaderError) as error:
        served(address, **options)
    assert not isinstance(error.value, LoaderTimeout)
    return str(error.value)


def test_the_files_are_private_and_are_never_overwritten(ours, theirs, tmp_path):
    before = {path.name: path.read_bytes() for path in ours.iterdir()}
    assert sorted(before) == ["ca.crt", "tls.crt", "tls.key", "token"]
    assert not any(path.stat().st_mode & 0o077 for path in [ours, *ours.iterdir()])
    assert not set(secrets_in(ours)) & set(secrets_in(theirs))
    assert "already holds" in run_command("credentials", ours).stdout
    assert before == {path.name: path.read_bytes() for path in ours.iterdir()}

    partial = copy_of(ours, tmp_path / "partial", "token")
    result = run_command("credentials", partial)
    assert result.returncode == 1 and "without ca.crt, tls.crt, tls.key" in result.stderr
    assert {path.name: path.read_bytes() for path in partial.iterdir()} == {"token": before["token"]}


def test_a_trainer_needs_two_files_and_its_receiver_shows_no_secret(
    server, ours, tmp_path, monkeypatch, capfd, caplog
):
    monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(copy_of(ours, tmp_path / "its", "ca.crt", "token")))
    expected = digests(LocalLoader(CONFIG, batch_size=4))
    assert served(server.address) == expected
    token, _ = secrets_in(ours)
    monkeypatch.setenv("BATCHSERVER_TOKEN", token)
    caplog.set_level("DEBUG")
    others = set(receivers())
    with RemoteLoader(server.address, batch_size=4) as loader:
        assert digests(loader) == expected
        (receiver,) = set(receivers()) - others
        shown = [receiver.cmdline(), receiver.environ(), loader, loader.stats(), loader.state_dict()]
    assert token not in repr([*shown, capfd.readouterr(), caplog.text])


def test_settings_in_a_traceback_show_no_secret():
    options = ChannelOptions(token="sesame", credentials=Certificates(b"ca", b"sesame", b"cert"))
    assert "sesame" not in repr([options, Security("sesame", pem={"key": b"sesame"})])


def test_a_pickled_loader_takes_the_credentials_of_its_new_place(server, ours, theirs, monkeypatch):
    monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(theirs))
    pickled = pickle.dumps(RemoteLoader(server.address, batch_size=4))
    monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(ours))
    with pickle.loads(pickled) as loader:
        assert len(list(loader)) == 2


def test_other_credentials_and_no_tls_are_refused_with_the_fix(server, ours, theirs, monkeypatch):
    token, _ = secrets_in(ours)
    messages = [refusal(server.address, token=token, insecure=True)]
    messages.append(
        refusal(server.address, token="wrong", tls=Tls(ours / "ca.crt", server_name="batchserver"))
    )
    monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(theirs))
    messages.append(refusal(server.address, insecure=True))
    for message, reason in zip(messages, ["requires TLS", "token is wrong", "is not trusted"], strict=True):
        assert reason in message and "BATCHSERVER_CREDENTIALS" in message and token not in message


def test_the_status_port_follows_the_same_rules(server, host, ours, theirs):
    def trusting(folder):
        context = ssl.create_default_context(cafile=folder / "ca.crt")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.check_hostname = False
        return context

    def metrics(token_of, tls):
        return get(status_port(server), "/metrics", secrets_in(token_of)[0], tls, host=host)

    assert "batchserver_ready" in metrics(ours, trusting(ours)).text
    other_token, no_tls = metrics(theirs, trusting(ours)), metrics(ours, None)
    assert other_token.status == 401 and "BATCHSERVER_CREDENTIALS" in other_token.text
    assert no_tls.status == 400 and "https://" in no_tls.text
    with pytest.raises(ssl.SSLCertVerificationError):
        metrics(theirs, trusting(theirs))


def test_a_client_without_tls_does_not_even_connect_beyond_loopback(host, monkeypatch):
    with socket.create_server((host, 0)) as listener:
        address = f"{host}:{listener.getsockname()[1]}"
        assert "insecure=True" in refusal(address, token="sesame")
        monkeypatch.setenv("BATCHSERVER_INSECURE", "1")
        assert "BATCHSERVER_CREDENTIALS" in refusal(address, insecure=False)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_insecure_on_both_ends_waives_tls_but_not_the_token(host, ours, tmp_path, monkeypatch):
    token, _ = secrets_in(ours)
    options = {"arguments": ["--host", host, "--insecure"], "env": {"BATCHSERVER_TOKEN": token}}
    with running_server(CONFIG, tmp_path, **options) as server:
        monkeypatch.setenv("BATCHSERVER_INSECURE", "1")
        assert len(served(server.address, token=token)) == 2
        assert "needs a token" in refusal(server.address)
        # A client that has TLS never falls back to plain text.
        monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(ours))
        assert "it does not use TLS" in refusal(server.address)


def test_mistakes_in_the_environment_are_named(server, ours, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHSERVER_INSECURE", "maybe")
    with pytest.raises(ValueError, match="BATCHSERVER_INSECURE must be 1 or 0"):
        served(server.address)
    monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(tmp_path / "typo"))
    with pytest.raises(ValueError, match=r"BATCHSERVER_CREDENTIALS: cannot read .*typo"):
        RemoteLoader(server.address, batch_size=4)
    assert len(list(LocalLoader(CONFIG, batch_size=4))) == 2
    monkeypatch.setenv("BATCHSERVER_CREDENTIALS", str(copy_of(ours, tmp_path / "trainer", "ca.crt", "token")))
    with pytest.raises(ConfigError, match=r"BATCHSERVER_CREDENTIALS: cannot read .*tls\.crt"):
        Security.checked(ServerSettings(), "127.0.0.1")
