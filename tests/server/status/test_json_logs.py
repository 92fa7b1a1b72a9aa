import json
from datetime import datetime

import pytest

from batchclient import LoaderError, RemoteLoader
from support.images import write_image_folder
from support.servers import run_command, running_server, wait_until, write_config
from support.toys import numbers

HOSTILE = 'a"}\n{"level": "forged\x1b[2J.jpg'


def entries(text):
    found = [json.loads(line) for line in text.splitlines()]
    for entry in found:
        assert entry.keys() == {"time", "level", "pid", "logger", "message"}
        assert datetime.fromisoformat(entry["time"]).utcoffset().total_seconds() == 0
    return found


def test_every_line_of_the_supervisor_and_its_workers_is_json(tmp_path):
    root = write_image_folder(tmp_path / "images", 1, 7)
    (root / "class_000" / HOSTILE).write_bytes(b"no image")
    pipeline = {"type": "pyramid_flow", "resolution": 32}
    datasets = {
        "train": {"source": {"type": "image_folder", "root": root}, "pipeline": pipeline},
        "failing": numbers(4, raises=[1]),
    }
    config = {"server": {"log_format": "json", "status_port": 0, "token": "sesame"}, "datasets": datasets}
    with running_server(config, tmp_path) as server:
        with RemoteLoader(server.address, batch_size=8, token="sesame") as loader:
            next(iter(loader))
        failing = RemoteLoader(server.address, "failing", batch_size=4, token="sesame")
        with failing, pytest.raises(LoaderError):
            next(iter(failing))
        wait_until(lambda: "is bad" in server.log)
        server.process.terminate()
        assert server.process.wait(60) == 0
    found = entries(server.log)

    def entry(words):
        return next(entry for entry in found if words in entry["message"])

    assert (entry("serving on")["level"], entry("serving on")["pid"]) == ("info", server.process.pid)
    assert entry("is bad")["level"] == "warning" and "forged" in entry("is bad")["message"]
    assert entry("KeyError")["level"] == "error" and entry("KeyError")["pid"] != server.process.pid
    assert entry("stopping") and "sesame" not in server.log


def test_a_failed_start_is_json_too(tmp_path):
    dataset = {
        "source": {"type": "image_folder", "root": tmp_path / "none"},
        "pipeline": {"type": "pyramid_flow"},
    }
    config = write_config({"server": {"log_format": "json"}, "datasets": {"train": dataset}}, tmp_path)
    result = run_command("--config", config, "--port", 0, "--workers", 1)
    last = entries(result.stderr)[-1]
    assert result.returncode == 1 and last["level"] == "error" and "none" in last["message"]
