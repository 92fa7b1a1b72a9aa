import pytest

from batchclient import LoaderError, LoaderTimeout, RemoteLoader, Tls
from batchserver.config.schema import ServerSettings
from batchserver.core.errors import ConfigError
from batchserver.serving.security import Security
from support.certificates import Authority
from support.servers import run_command, running_server, write_config
from support.toys import config_of, numbers

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ours, theirs = Authority(folder, "ours"), Authority(folder, "theirs")
    cert, key = ours.issue("pool.test", "127.0.0.1")
    return {
        "server": {"cert": str(cert), "key": str(key), "client_ca": str(ours.path)},
        "right": Tls(ours.path, *ours.issue("trainer")),
        "stranger": Tls(ours.path, *theirs.issue("stranger")),
        "other_ca": theirs.path,
    }


@pytest.fixture(scope="module")
def server(pki, tmp_path_factory):
    config = {"server": {"tls": pki["server"]}, **config_of(numbers(8))}
    with running_server(config, tmp_path_factory.mktemp("tls"), env={"BATCHSERVER_TOKEN": TOKEN}) as server:
        yield server
        assert TOKEN not in server.log


def steps(server, **options):
    with RemoteLoader(server.address, batch_size=4, **options) as loader:
        return len(list(loader))


def test_credentials_come_from_arguments_or_the_environment(server, pki, tmp_path, monkeypatch):
    right = pki["right"]
    assert steps(server, token=TOKEN, tls=right) == 2
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    monkeypatch.setenv("BATCHSERVER_TOKEN_FILE", str(tmp_path / "token"))
    for name, value in {
        "CA": right.ca,
        "CERT": right.cert,
        "KEY": right.key,
        "SERVER_NAME": "pool.test",
    }.items():
        monkeypatch.setenv(f"BATCHSERVER_TLS_{name}", str(value))
    assert steps(server) == 2


def test_wrong_credentials_are_refused_clearly_and_others_carry_on(server, pki):
    right = pki["right"]
    cases = [
        ("wrong-sesame", right, "the token is wrong"),
        (None, right, "needs a token"),
        (TOKEN, Tls(pki["other_ca"], right.cert, right.key), "certificate is not trusted"),
        (TOKEN, Tls(right.ca, right.cert, right.key, "other.test"), "certificate is not trusted"),
        (TOKEN, pki["stranger"], "accept this client's certificate"),
        (TOKEN, Tls(right.ca), "accept this client's certificate"),
        (TOKEN, None, "requires TLS; set BATCHSERVER_CREDENTIALS"),
    ]
    with RemoteLoader(server.address, batch_size=4, token=TOKEN, tls=right) as bystander:
        for token, tls, message in cases:
            with pytest.raises(LoaderError, match=message) as error:
                steps(server, token=token, tls=tls, timeout=60)
            assert not isinstance(error.value, LoaderTimeout) and "sesame" not in str(error.value)
            assert len(list(bystander)) == 2


def test_a_public_bind_needs_protection_or_consent(tmp_path, pki):
    result = run_command("--config", write_config(config_of(numbers(8)), tmp_path), "--host", "0.0.0.0")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "--insecure" in result.stderr

    def check(**keys):
        return Security.checked(ServerSettings.parse(keys, "server"), "0.0.0.0")

    assert check(insecure=True).token is None and check(tls=pki["server"]).token is None
    assert check(insecure=True, token=TOKEN).refusal("guess")
    with pytest.raises(ConfigError, match=r"in the clear; run `batchserver credentials DIR`"):
        check(token=TOKEN)
    for keys in ({"tls": {**pki["server"], "client_ca": None}}, {"token": ""}):
        with pytest.raises(ConfigError, match="anyone on the network"):
            check(**keys)
    with pytest.raises(ConfigError, match=r"server\.tls: cannot load cert"):
        check(tls={**pki["server"], "key": str(pki["right"].key)})
