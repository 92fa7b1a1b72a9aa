import json
import subprocess
import sys

from support.deploy import DEPLOY, Container, dockerfile_stages, run_tool
from support.images import write_image_folder
from support.servers import wait_until
from support.status import metrics

TOKEN = "open-sesame"


def compose_config(tmp_path, **variables):
    words = ["-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    return run_tool("docker-compose", *words, env={"HOME": str(tmp_path), **variables})


def services(tmp_path, **variables):
    result = compose_config(tmp_path, BATCHSERVER_TOKEN=TOKEN, **variables)
    assert result.returncode == 0 and not result.stderr, result.stderr
    return json.loads(result.stdout)["services"]


def test_it_needs_a_token_and_no_data_and_its_servers_can_be_scaled(tmp_path):
    refused = compose_config(tmp_path)
    assert refused.returncode != 0 and "openssl rand" in refused.stderr
    server = services(tmp_path)["server"]
    assert server["environment"]["IMAGENET_ROOT"] == ""
    assert "server.generated_images=false" in server["command"]
    assert "container_name" not in server and server["deploy"]["replicas"] > 1
    assert [(port["host_ip"], port.get("published")) for port in server["ports"]] == [("127.0.0.1", None)]


def test_two_replicas_pass_their_health_check_and_feed_the_trainer(tmp_path, keep):
    images = write_image_folder(tmp_path / "images", 2, 8)
    config = services(tmp_path, IMAGENET_ROOT=str(images), WORKERS="1", STEPS="12")
    server, trainer = config["server"], config["trainer"]

    def mounts(service):
        # A bind's source is absolute, and stays as it is.
        return {volume["target"]: tmp_path / volume["source"] for volume in service["volumes"]}

    def is_healthy(replica):
        kind, program, *words = server["healthcheck"]["test"]
        assert (kind, program) == ("CMD", "python")
        return not subprocess.run(
            [sys.executable, *map(replica.local, words)], capture_output=True
        ).returncode

    replicas = [Container(mounts(server), [50051, 8080]) for _ in range(server["deploy"]["replicas"])]
    assert not is_healthy(replicas[0])
    words = [*json.loads(dict(dockerfile_stages()[-1])["ENTRYPOINT"]), *server["command"]]
    env = {**server["environment"], "XDG_CACHE_HOME": "/cache"}
    jobs = [keep(r.start(words, env, [f"--port={r.ports[50051]}"])) for r in replicas]
    for replica, job in zip(replicas, jobs, strict=True):
        job.wait_for(lambda job=job: "serving on" in job.log)
        assert is_healthy(replica)

    addresses = ",".join(f"127.0.0.1:{replica.ports[50051]}" for replica in replicas)
    words = [word.replace("server:50051", addresses) for word in trainer["entrypoint"] + trainer["command"]]
    assert addresses in " ".join(words)
    assert "step 12 " in keep(Container(mounts(trainer)).start(words, trainer["environment"])).finish()
    assert (tmp_path / "checkpoints/step-000000012/.metadata").exists()
    wait_until(lambda: all(metrics(r.ports[8080], token=TOKEN)["samples_total", "train"] for r in replicas))
