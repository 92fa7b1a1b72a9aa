"""compose.yaml without an engine: Compose resolves it, and its commands run as local processes."""

import json
import subprocess
import sys

from support.deploy import DEPLOY, Container, run_tool
from support.images import write_image_folder
from support.torchrun import ROOT


def services(tmp_path, **variables):
    words = ["-f", DEPLOY / "compose.yaml", "--profile", "trainer", "config", "--format", "json"]
    env = {"HOME": str(tmp_path), "PWD": str(tmp_path), **variables}
    result = run_tool("docker-compose", *words, env=env)
    assert result.returncode == 0 and not result.stderr, result.stderr
    return json.loads(result.stdout.replace("$$", "$"))["services"]


def container(tmp_path, service, ports=()):
    # A bind's source is absolute, and stays as it is.
    mounts = {volume["target"]: tmp_path / volume["source"] for volume in service["volumes"]}
    for volume in service["volumes"]:
        if volume["type"] == "volume":
            mounts[volume["target"]].mkdir(exist_ok=True)
    outside = {f"/{name}": f"/{name}" for name in ("dev", tmp_path.parts[1])}
    return Container({**mounts, **outside, "/app": ROOT}, ports)


def test_it_needs_no_variable_and_publishes_only_on_loopback(tmp_path):
    server = services(tmp_path)["server"]
    assert "container_name" not in server and server["deploy"]["replicas"] > 1
    assert {(port["host_ip"], port.get("published")) for port in server["ports"]} == {("127.0.0.1", None)}
    assert all(volume.get("read_only") for volume in server["volumes"] if volume["type"] == "bind")


def test_setup_refuses_generated_images_that_nobody_asked_for(tmp_path, keep):
    setup = services(tmp_path)["setup"]
    job = container(tmp_path, setup).start(setup["entrypoint"] + setup["command"], setup["environment"])
    assert "set DATA or GENERATED_IMAGES=true" in keep(job).finish(status=1)


def test_a_server_passes_its_health_check_and_feeds_a_trainer_that_lacks_its_key(tmp_path, keep):
    images = write_image_folder(tmp_path / "images", 2, 8)
    config = services(tmp_path, DATA=str(images), WORKERS="1", STEPS="3")
    setup, server, trainer = config["setup"], config["server"], config["trainer"]
    words = setup["entrypoint"] + setup["command"]
    assert "16 records" in keep(container(tmp_path, setup).start(words, setup["environment"])).finish()
    assert sorted(file.name for file in tmp_path.glob("trainer-credentials/*")) == ["ca.crt", "token"]

    replica = container(tmp_path, server, [50051, 8080])
    probe = [sys.executable, *map(replica.local, server["healthcheck"]["test"][2:])]
    assert subprocess.run(probe, capture_output=True).returncode != 0
    job = keep(replica.start(["batchserver", *server["command"]], server["environment"]))
    job.wait_for(lambda: "serving on" in job.log)
    assert subprocess.run(probe).returncode == 0

    words = [word.replace("server:50051", f"127.0.0.1:{replica.ports[50051]}") for word in trainer["command"]]
    assert "step 3 " in keep(container(tmp_path, trainer).start(words, trainer["environment"])).finish()
