import pytest

from batchserver.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)

    def command(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return command
