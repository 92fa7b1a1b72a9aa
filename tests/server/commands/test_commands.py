import itertools
import json
import math

import pytest
import torch

from batchclient import RemoteLoader
from batchserver import LocalLoader
from batchserver.cli import main
from support.images import write_image_folder
from support.servers import running_server, write_config
from support.toys import config_of, digests, lines_source, numbers

CONFIG = config_of(numbers(50, payload=1000, bad=[9], sample_seconds=0.001))


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)

    def command(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
        output = capsys.readouterr()
        return status, output.out + output.err

    return command


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(CONFIG, tmp_path_factory.mktemp("server")) as server:
        yield server


def test_check_prints_a_batch_and_with_all_lists_the_bad_records(command, tmp_path):
    root = write_image_folder(tmp_path / "images", 2, 5)
    (root / "class_001/0002.jpg").write_bytes(b"<html>")
    words = ["check", "--config", "imagenet_pyramid.yaml", f"datasets.train.source.root={root}"]
    status, output = command(*words, "--batch-size", 4)
    assert status == 0 and "train: 10 records" in output
    assert f"pixel_values: torch.float32 [{64**2 + 32**2 + 16**2 + 8**2}, 48]" in output and " MB " in output
    status, output = command(*words, "--all")
    assert status == 1 and "bad: class_001/0002.jpg: " in output and "1 of 10 records are bad" in output


def test_bench_and_plan_measure_a_running_server(command, server):
    words = ["--server", server.address, "--seconds", 0.3, "--batch-size", 4]
    status, output = command("bench", *words)
    assert status == 0 and all(unit in output for unit in ("samples/s", "MB/s", "server CPU", "trainer CPU"))
    plan = json.loads(
        command("plan", *words, "--gpus", 512, "--step-time", 0.01, "--json")[1].splitlines()[0]
    )
    assert plan["bytes_per_sample"] == 1016 and plan["samples_per_second"] < 1000
    assert plan["gbit_per_second"] == pytest.approx(204_800 * 1016 * 8 / 1e9)
    assert plan["server_cores"] == math.ceil(1.25 * 204.8 * plan["server_cpu_ms_per_sample"]) > 0


def test_bench_starts_and_stops_a_server_of_its_own(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", __file__.rpartition("/server/")[0])
    words = [
        "--config",
        write_config(CONFIG, tmp_path),
        "--workers",
        1,
        "--seconds",
        0.2,
        "--step-time",
        0.02,
    ]
    status, output = command("bench", *words, "--batch-size", 2, "--json")
    assert status == 0 and json.loads(output.splitlines()[0])["samples_per_second"] <= 100


def test_replay_rebuilds_every_step_of_every_rank_across_elastic_resumes(command, server, tmp_path):
    received, state = {}, None
    for size, batch_size, steps, skipped in [(2, 4, 8, 0), (3, 2, 5, 2), (1, 7, 6, 0)]:
        for rank in range(size):
            with RemoteLoader(
                server.address, batch_size=batch_size, rank=rank, world_size=size, endless=True
            ) as loader:
                if state:
                    loader.load_state_dict(state)
                loader.skip(skipped)
                for batch in itertools.islice(loader, steps):
                    received[loader.last_batch.step, rank] = batch, loader.last_batch.names
                last_state = loader.state_dict()
        state = last_state
    torch.save({"model": torch.ones(3), "data": [state]}, tmp_path / "checkpoint.pt")
    words = ["replay", "--config", server.config_file, "--cursor", tmp_path / "checkpoint.pt"]
    assert len(received) == 37
    for (step, rank), (batch, names) in received.items():
        status, output = command(*words, "--step", step, "--rank", rank, "--output", tmp_path / "batch.pt")
        assert status == 0 and f"sample 1: {names[1]}\n" in output
        assert digests([torch.load(tmp_path / "batch.pt")]) == digests([batch])
    assert "rank 2 had no batch at step 3" in command(*words, "--step", 3, "--rank", 2)[1]
    assert "other data" in command(*words, "--step", 3, "datasets.train.pipeline.count=51")[1]


def test_replay_knows_the_weights_of_each_step(command, tmp_path):
    sources = {
        name: lines_source(tmp_path / f"{name}.jsonl", range(n, n + 20)) for name, n in (("a", 0), ("b", 50))
    }
    received, state = [], None
    for weights in ({"a": 1, "b": 3}, {"a": 5, "b": 1}):
        entries = {name: {"weight": weight, "source": sources[name]} for name, weight in weights.items()}
        config = write_config(config_of(numbers(source={"type": "mixture", "sources": entries})), tmp_path)
        loader = LocalLoader(config, batch_size=6, endless=True)
        if state:
            loader.load_state_dict(state)
        received += digests(itertools.islice(loader, 8))
        state = loader.state_dict()
    (tmp_path / "cursor.json").write_text(json.dumps(state), encoding="utf-8-sig")
    for step, digest in enumerate(received):
        words = ["--cursor", tmp_path / "cursor.json", "--step", step, "--output", tmp_path / "batch.pt"]
        assert command("replay", "--config", config, *words)[0] == 0
        assert digests([torch.load(tmp_path / "batch.pt")]) == [digest]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--config"),
        (["chek"], "did you mean 'check'"),
        (["bench"], "either --server"),
        (["bench", "--server", "a:b"], "HOST:PORT"),
        (["plan", "--gpus", 0, "--step-time", 1], "at least 1"),
        (["index", "--config", "synthetic", "--part", "8/8"], "0/8"),
        (["check", "--config", "synthetic", "--dataset", "val"], "there is no dataset 'val'"),
        (["replay", "--config", "synthetic", "--cursor", __file__, "--step", 0], "json.dump or torch.save"),
    ],
)
def test_a_wrong_command_line_gets_one_line(command, words, message):
    status, output = command(*words)
    assert status != 0 and output.count("\n") == 1 and message in output
