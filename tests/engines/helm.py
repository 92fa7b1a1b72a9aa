"""A user of the Helm chart, who types the commands of docs/guides/kubernetes.md, and that user's trainers."""

import json
import re
import uuid

import yaml

from engines.docker import TRAINER_IMAGE
from engines.kubernetes import REGISTRY
from engines.sandbox import ROOT, wait_until
from engines.training import add_four_images, wait_for_more_steps
from support.images import write_image_folder

GUIDE = (ROOT / "docs/guides/kubernetes.md").read_text().replace("\\\n", "")
TRIAL, INSTALL = re.findall(r"^```console\n(.*?)\n```", GUIDE, re.MULTILINE | re.DOTALL)
EXAMPLES = ROOT / "deploy/helm/examples"
SERVERS = "pods --selector app.kubernetes.io/component=server"

# The chart's default requests are larger than the node. Everything else keeps its default.
SMALL = {"resources": {"requests": {"cpu": "100m", "memory": "128Mi"}}}
SMALL_VALUES = {"index": SMALL, "prepare": SMALL, "servers": SMALL}
IMAGES = {"image": "image", "steps": [{"resize": 48}, {"random_crop": 32}, "random_horizontal_flip"]}
DATASET = {
    "source": {"type": "folder", "root": "/data/train"},
    "pipeline": {"type": "recipe", "batch": {"images": IMAGES, "labels": {"integer": "cls"}}},
}


def resource(kind, name, api="v1", **keys):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **keys}


class Operator:
    """A user with a namespace, and a folder that holds `deploy`, `train.yaml` and the volumes' contents."""

    def __init__(self, cluster):
        self.cluster, self.sandbox = cluster, cluster.sandbox
        self.namespace = f"team-{uuid.uuid4().hex[:6]}"
        self.inside = f"/work/{self.namespace}"
        self.folder = self.sandbox.path(self.inside)
        self.folder.mkdir()
        (self.folder / "deploy").symlink_to("/source/deploy")
        (self.folder / "small.json").write_text(json.dumps(SMALL_VALUES))
        self.write_config()
        self.run(f"""
            kubectl create namespace {self.namespace}
            kubectl label namespace {self.namespace} pod-security.kubernetes.io/enforce=restricted
            kubectl config set-context --current --namespace {self.namespace}
            kubectl create configmap checks --from-file /source/tests/engines/trainer.py
        """)

    def attempt(self, script):
        return self.sandbox.attempt(f"cd {self.inside}\n{script}", env={"REGISTRY": REGISTRY})

    def run(self, script):
        return self.sandbox.run(f"cd {self.inside}\n{script}", env={"REGISTRY": REGISTRY})

    def write_config(self, **keys):
        (self.folder / "train.yaml").write_text(yaml.safe_dump({"datasets": {"train": DATASET | keys}}))

    def add_volume(self, claim, kind="local"):
        """Provision the volume of a future claim. `fsGroup` applies to `local`, but not to `hostPath`."""
        (self.folder / claim).mkdir(exist_ok=True)
        node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]}
        spec = {
            kind: {"path": f"{self.inside}/{claim}"},
            "claimRef": {"namespace": self.namespace, "name": claim},
            "storageClassName": "default",
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "nodeAffinity": {"required": {"nodeSelectorTerms": [node]}},
        }
        self.cluster.create(resource("PersistentVolume", f"{self.namespace}-{claim}", spec=spec))

    def add_claim(self, name, kind="local"):
        self.add_volume(name, kind)
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.cluster.create(resource("PersistentVolumeClaim", name, spec=spec))

    def add_photos(self):
        self.add_claim("photos")
        write_image_folder(self.folder / "photos/train", 3, 20)

    def add_four_photos(self):
        add_four_images(self.sandbox, f"{self.inside}/photos/train")

    def install(self, options=""):
        self.run(f"{INSTALL} --values small.json {options}")

    def failed_install(self, options=""):
        result = self.attempt(f"{INSTALL} --values small.json {options}")
        assert result.returncode == 1, result.stdout
        return result.stdout + result.stderr

    def ready_servers(self, count):
        """Wait until there are exactly `count` servers, all ready, and return their pods by name."""

        def settled():
            pods = self.cluster.get(SERVERS)["items"]
            statuses = [status for pod in pods for status in pod["status"].get("containerStatuses", [])]
            is_ending = any("deletionTimestamp" in pod["metadata"] for pod in pods)
            ready = [status for status in statuses if status["ready"]]
            return pods if len(ready) == len(pods) == count and not is_ending else None

        return {pod["metadata"]["name"]: pod for pod in wait_until(settled, f"{count} ready servers")}

    def undisturbed(self, steps, data="photos"):
        """Return the output of trainer.py with a `LocalLoader`, outside the cluster."""
        (self.folder / "local.yaml").write_text(yaml.safe_dump({"datasets": {"train": DATASET}}))
        mounts = (
            f"-v $PWD/{data}:/data:ro -v $PWD/local.yaml:/local.yaml:ro -v /source/tests/engines:/checks:ro"
        )
        command = f"--entrypoint python {TRAINER_IMAGE} /checks/trainer.py /local.yaml {steps}"
        return batch_lines(self.run(f"docker run --rm --network none {mounts} {command}"))


def batch_lines(log):
    return re.findall(r"^(?:records|step) .*", log, re.MULTILINE)


class Trainer:
    """The Job of examples/trainer.yaml, running trainer.py for some steps or until `finish`."""

    def __init__(self, operator, steps=None):
        self.operator, self.steps = operator, steps
        self.name = f"trainer-{uuid.uuid4().hex[:6]}"
        job = yaml.safe_load((EXAMPLES / "trainer.yaml").read_text()) | {"metadata": {"name": self.name}}
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        container["image"] = f"{REGISTRY}/{TRAINER_IMAGE}"
        container["command"] = ["python", "/checks/trainer.py"]
        container["args"] = [container["args"][0].removeprefix("--server="), str(steps or "/tmp/stop")]
        container["volumeMounts"].append({"name": "checks", "mountPath": "/checks"})
        pod["volumes"].append({"name": "checks", "configMap": {"name": "checks"}})
        operator.cluster.create(job)

    def log(self):
        return self.operator.attempt(f"kubectl logs job/{self.name}").stdout

    def has_succeeded(self):
        status = self.operator.cluster.get(f"job/{self.name}")["status"]
        assert not status.get("failed"), self.log()
        return status.get("succeeded")

    def advance(self):
        wait_for_more_steps(self.log, "from the cluster")

    def finish(self):
        if not self.steps:
            self.operator.attempt(f"kubectl exec job/{self.name} -- touch /tmp/stop")
        wait_until(self.has_succeeded, "the trainer to end")
        return batch_lines(self.log())
