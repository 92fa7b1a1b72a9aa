import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

from batchclient import RemoteLoader
from batchserver import LocalLoader
from batchserver.cli.measuring import trainer_cpu_seconds
from support.images import write_image_folder
from support.servers import COMMAND, running_server, write_config
from support.toys import config_of, digests, lines_source, numbers

CONFIG = config_of(numbers(50, payload=1000, bad=[9], sample_seconds=0.001))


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


def test_check_opens_a_dataset_once_and_warns_of_missing_secrets(command, tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"class_id": 1, "tokens": [2]}')
    words = [f"datasets.train.source.path={tmp_path}/a.jsonl", f"server.token_file={tmp_path}/absent"]
    assert command("check", "--config", "pretokenized", *words)[0] == 0
    assert caplog.text.count("1 records, snapshot") == 1
    assert f"a server would not start here: server.token: cannot read the token in {tmp_path}" in caplog.text


def test_an_ascii_locale_and_a_closed_pipe_give_no_traceback(tmp_path):
    (tmp_path / "a.jsonl").write_text("{}")
    words = [*COMMAND, "index", "--config", "pretokenized", "--verify"]
    words += [f"datasets.train.source.path={tmp_path}/a.jsonl", f"server.index_dir={tmp_path}/é"]
    options = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}, "stderr": subprocess.PIPE, "timeout": 60}
    assert b"/\\xe9" in subprocess.run(words, stdout=subprocess.PIPE, **options).stdout
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        result = subprocess.run(words, stdout=closed, **options)
    assert result.returncode == 141 and b"Error" not in result.stderr


def test_replay_names_a_faulty_checkpoint_and_never_overwrites_one(command, tmp_path):
    with LocalLoader(CONFIG, batch_size=2) as loader:
        next(iter(loader))
        state = loader.state_dict()
    path = tmp_path / "checkpoint.pt"
    torch.save(state, path)
    saved = path.read_bytes()
    words = ["replay", "--config", write_config(CONFIG, tmp_path), "--cursor", path, "--step", 0]
    status, output = command(*words)
    assert status == 0 and "note: " not in output
    assert "the cursor was saved before step 1" in command(*words[:-1], 1)[1]
    assert "would overwrite" in command(*words, "--output", path)[1] and path.read_bytes() == saved
    path.write_bytes(saved[:500])
    assert f"{path}: it is cut short" in command(*words)[1]
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert "save the cursor as JSON" in command(*words)[1]
    path.write_text(json.dumps(state | {"seed": "x"}))
    assert f"{path}: the cursor is damaged" in command(*words)[1]


def test_bench_and_plan_measure_a_running_server(command, server):
    words = ["--server", server.address, "--seconds", 0.3, "--batch-size", 4]
    status, output = command("bench", *words)
    assert status == 0 and all(unit in output for unit in ("samples/s", "MB/s", "server CPU", "trainer CPU"))
    plan = json.loads(
        command("plan", *words, "--gpus", 512, "--step-time", 0.01, "--json")[1].splitlines()[0]
    )
    assert plan["bytes_per_sample"] == 1016 and plan["samples_per_second"] < 2000
    assert plan["gbit_per_second"] == pytest.approx(204_800 * 1016 * 8 / 1e9)
    assert plan["server_cores"] == math.ceil(1.25 * 204.8 * plan["server_cpu_ms_per_sample"]) > 0


def test_the_trainers_cpu_time_includes_a_child_such_as_the_receiving_process():
    others = set(psutil.Process().children())
    before = trainer_cpu_seconds(others) - time.process_time()
    script = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        counted = trainer_cpu_seconds(others) - time.process_time() - before
        excluded = trainer_cpu_seconds(others | {psutil.Process(child.pid)}) - time.process_time() - before
        child.communicate(b"\n")
    assert excluded < 0.1 < counted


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
    torch.save(
        {"model": torch.ones(3), "args": argparse.Namespace(lr=1), "data": [state]},
        tmp_path / "checkpoint.pt",
    )
    words = ["replay", "--config", server.config_file, "--cursor", tmp_path / "checkpoint.pt"]
    assert len(received) == 37
    for (step, rank), (batch, names) in received.items():
        status, output = command(*words, "--step", step, "--rank", rank, "--output", tmp_path / "batch.pt")
        assert status == 0 and f"sample 1: {names[1]}\n" in output
        assert digests([torch.load(tmp_path / "batch.pt")]) == digests([batch])
    assert "rank 2 had no batch at step 3" in command(*words, "--step", 3, "--rank", 2)[1]
    assert "count was 50 and" in command(*words, "--step", 3, "datasets.train.pipeline.count=51")[1]


def test_replay_uses_the_snapshot_of_its_step(command, tmp_path):
    source = lines_source(tmp_path / "a.jsonl", range(20))
    config = write_config(config_of(numbers(source=source)), tmp_path)
    with LocalLoader(config, batch_size=6) as loader:
        received = digests(loader)
        (tmp_path / "cursor.json").write_text(json.dumps(loader.state_dict()))
    added = lines_source(tmp_path / "b.jsonl", range(20, 30))
    grown = source | {"path": [source["path"], added["path"]]}
    config = write_config(config_of(numbers(source=grown)), tmp_path)
    words = ["--cursor", tmp_path / "cursor.json", "--step", 2, "--output", tmp_path / "batch.pt"]
    assert command("replay", "--config", config, *words)[0] == 0
    assert digests([torch.load(tmp_path / "batch.pt")]) == received[2:]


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
        (["--config", "synthetic", "check"], "the command comes first"),
        (["check", "--config", "~no-such-user/a.yaml"], "cannot read the config"),
        (["check", "--config", "synthetic", "--batch-size", 10**8], "at most 65,536"),
        (["preview", "--config", "synthetic", "--output", "a.png", "--world-size", 10**11], "at most"),
        (["bench", "--step-time", "200ms"], "no unit"),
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


def test_a_command_that_needs_torch_says_how_to_get_it():
    """The server image has no torch."""
    code = "import sys; sys.modules['torch'] = None; from batchserver.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", code, "bench"], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "EXTRA=torch" in result.stderr
