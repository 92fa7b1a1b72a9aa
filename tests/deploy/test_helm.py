"""The Helm chart, rendered by Helm and validated offline. Its pods' commands and probes are run on loopback.

tests/engines installs it on a real kubelet.
"""

import base64
import json
import re
import ssl
import tempfile

import pytest
import yaml

from batchclient import RemoteLoader
from batchserver.config.schema import ServerSettings
from support.deploy import DEPLOY, Container, run_tool
from support.images import write_image_folder
from support.s3 import ACCESS_KEY, NO_WEED, REGION, SECRET_KEY, find_weed, running_s3
from support.status import get

CHART = DEPLOY / "helm"
CONFIG = """
datasets:
  train:
    source: {type: folder, root: /data/train}
    prepared: /prepared/train
    pipeline: {type: recipe, batch: {images: {image: image, steps: [{resize: [8, 8]}]}}}
"""
REQUIRED = {"image": "registry.example.com/batchserver:1", "config": CONFIG}
ON_VOLUMES = {
    "data": {"claim": "photos"},
    "index": {"parts": 2},
    "prepare": {"enabled": True, "claim": "copy"},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "123"}},
}
IN_A_BUCKET = {
    "index": {"url": "s3://bucket/index", "tolerations": [{"operator": "Exists"}]},
    "credentials": {"secret": "own"},
    "imagePullSecrets": ["registry"],
    "env": {"AWS_REGION": "eu-west-1"},
    "envSecrets": ["keys"],
    "serviceAccount": "reader",
    "volumes": [{"name": "scratch", "emptyDir": {}}],
    "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    "autoscaling": {"sentBytesPerSecond": "750M"},
}


def helm(*words, values):
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(values, file)
        file.flush()
        return run_tool("helm", *words, "--values", file.name)


def rendered(values, *options):
    """Return each resource of the release `batchserver` under its kind and name."""
    result = helm("template", "batchserver", CHART, "--namespace=team", *options, values=values)
    assert result.returncode == 0, result.stderr
    return by_kind_and_name(result.stdout)


def by_kind_and_name(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def examples():
    texts = [(CHART / "examples" / name).read_text() for name in ("trainer.yaml", "two-trainers.yaml")]
    return by_kind_and_name("\n---\n".join(texts))


@pytest.fixture(scope="module")
def resources():
    return rendered(REQUIRED | ON_VOLUMES)


def jobs_in_order(resources):
    jobs = [each for (kind, _), each in resources.items() if kind == "Job"]
    return sorted(jobs, key=lambda job: int(job["metadata"]["annotations"]["helm.sh/hook-weight"]))


def expanded(text, variables):
    """Expand `$(NAME)` and `$$` as the kubelet does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", text)


class Pod(Container):
    """What a kubelet would make of a workload's template. Claims are folders in `root`."""

    def __init__(self, resources, workload, root):
        template = workload["spec"]["template"]
        (self.container,) = template["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in self.container["volumeMounts"]}
        self.secrets = [
            resources["Secret", each["secretRef"]["name"]] for each in self.container.get("envFrom", [])
        ]
        own = root / workload["metadata"]["name"]
        mounts = {
            path: root / claim["claimName"]
            if (claim := volume.get("persistentVolumeClaim"))
            else own / path[1:]
            for path, volume in mounted.items()
        }
        super().__init__(mounts, [port["containerPort"] for port in self.container.get("ports", [])])
        for path, volume in mounted.items():
            mounts[path].mkdir(exist_ok=True, parents=True)
            for item in volume.get("downwardAPI", {}).get("items", []):
                name = re.fullmatch(r"metadata.annotations\['(.*)'\]", item["fieldRef"]["fieldPath"])[1]
                (mounts[path] / item["path"]).write_text(
                    self.local(template["metadata"]["annotations"][name])
                )
            if secret := volume.get("secret"):
                data = resources["Secret", secret["secretName"]]["data"]
                for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                    (mounts[path] / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))

    def environment(self):
        variables = {name: value for secret in self.secrets for name, value in secret["stringData"].items()}
        # The one variable without a value is the number of requested cores.
        return variables | {entry["name"]: entry.get("value", "1") for entry in self.container.get("env", [])}

    def run(self, index=0):
        variables = self.environment() | {"JOB_COMPLETION_INDEX": str(index)}
        words = [expanded(word, variables) for word in self.container["args"]]
        return self.start(["batchserver", *words], variables)

    def passes(self, probe):
        request = self.container[probe]["httpGet"]
        (port,) = [
            each["containerPort"] for each in self.container["ports"] if each["name"] == request["port"]
        ]
        # A kubelet neither checks the server's certificate nor has credentials.
        tls = ssl._create_unverified_context() if request["scheme"] == "HTTPS" else None
        try:
            return get(self.ports[port], request["path"], tls=tls).status == 200
        except OSError:
            return False


def test_helm_finds_no_fault():
    result = helm("lint", "--strict", CHART, values=REQUIRED | ON_VOLUMES)
    assert result.returncode == 0 and "WARN" not in result.stdout, result.stdout


def test_every_resource_fits_the_strict_schemas(resources):
    trial = rendered({"image": "batchserver"}, "--values", CHART / "examples/trial.yaml")
    groups = (resources, rendered(REQUIRED | IN_A_BUCKET), trial, examples())
    every = [each for group in groups for each in group.values() if "coreos" not in each["apiVersion"]]
    distinct = list({json.dumps(resource): resource for resource in every}.values())
    misspelt = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "typo"}, "spec": {"port": []}}
    text = yaml.safe_dump_all([*distinct, misspelt])
    lines = run_tool("kubernetes-validate", "--strict", "-k", "1.31", "-", input=text).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["INFO"] * len(distinct) + ["ERROR"], lines


def test_selectors_choose_the_servers_and_admit_the_example_trainers(resources):
    spec = {kind: each.get("spec") for (kind, name), each in resources.items() if name == "batchserver"}
    selector = spec["Service"]["selector"]
    assert selector.items() <= spec["Deployment"]["template"]["metadata"]["labels"].items()
    for job in jobs_in_order(resources):
        assert not selector.items() <= job["spec"]["template"]["metadata"]["labels"].items()
    for kind in ("Deployment", "PodDisruptionBudget", "PodMonitor", "NetworkPolicy"):
        assert spec[kind].get("selector", spec[kind].get("podSelector")) == {"matchLabels": selector}

    (rule,) = [rule for rule in spec["NetworkPolicy"]["ingress"] if rule["ports"] == [{"port": "grpc"}]]
    for name in ("trainer", "train"):
        labels = examples()["Job", name]["spec"]["template"]["metadata"]["labels"]
        assert rule["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()


def test_no_monitoring_peers_means_that_nobody_reaches_the_status_port():
    policy = rendered(REQUIRED | {"networkPolicy": {"monitoring": []}})["NetworkPolicy", "batchserver"]
    assert [rule["ports"] for rule in policy["spec"]["ingress"]] == [[{"port": "grpc"}]]


def test_the_defaults_allow_for_dns_draining_and_large_nodes(resources):
    servers = resources["Deployment", "batchserver"]["spec"]
    assert servers["minReadySeconds"] > 30 + 2  # The DNS cache's time, and a loader's time between lookups.
    assert servers["template"]["spec"]["terminationGracePeriodSeconds"] > ServerSettings().drain_seconds + 2
    assert "replicas" not in servers  # An upgrade would otherwise undo the autoscaler's work.
    for name in ("scan", "prepare", "index"):  # These start a process for each core that they may use.
        (container,) = resources["Job", f"batchserver-{name}"]["spec"]["template"]["spec"]["containers"]
        assert container["resources"]["limits"]["cpu"]


def test_a_bucket_and_a_secret_of_ones_own_replace_the_claim_and_the_credentials():
    resources = rendered(REQUIRED | IN_A_BUCKET)
    assert not {"PersistentVolumeClaim", "Secret"} & {kind for kind, _ in resources}
    for key in (("Deployment", "batchserver"), ("Job", "batchserver-index")):
        pod = resources[key]["spec"]["template"]["spec"]
        assert not any("persistentVolumeClaim" in volume for volume in pod["volumes"])
        assert "server.index_dir=s3://bucket/index" in pod["containers"][0]["args"]
        secrets = [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume]
        assert secrets == (["own"] if key[0] == "Deployment" else [])


def test_text_in_values_stays_text():
    text = "{{ fail 1 }} <no value> $(HOME) $$ ${X} 'a' \"b\" \\n # \u732b \U0001f408\r\n---\nkind: Pod\n\t "
    url = "s3://bucket/a: b, #$(HOME)"
    values = {"config": CONFIG + text, "env": {"NO": text}, "index": {"url": url}, "data": {"claim": "123"}}
    resources = rendered(REQUIRED | values)
    for key in (("Deployment", "batchserver"), ("Job", "batchserver-index")):
        template = resources[key]["spec"]["template"]
        (container,) = template["spec"]["containers"]
        assert template["metadata"]["annotations"] == {"batchserver/config": CONFIG + text}
        assert container["env"][-1]["name"] == "NO" and expanded(container["env"][-1]["value"], {}) == text
        arguments = [expanded(word, {"REQUESTED_CORES": "1"}) for word in container["args"]]
        assert f"server.index_dir={url}" in arguments
        assert template["spec"]["volumes"][-1]["persistentVolumeClaim"]["claimName"] == "123"


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("image=", "--set image="),
        ("image=two words", "image"),
        ("config=train.yaml", "--set-file config="),
        ("replicas=3", "replicas"),
        ("servers.replicas=0", "servers.replicas"),
        ("servers.replicas=33", "autoscaling.maxReplicas"),
        ("servers.resources.limits.memory=16", "servers.resources.limits.memory"),
        ("index.resources.limits.cpu=null", "index.resources.limits"),
        ("index.url=bucket/index", "index.url"),
        ("index.url=s3://bucket,index.claim=index", "index.url and index.claim"),
        ("data.claim=My_Data", "data.claim"),
        ("data.claim=all,index.claim=all", "index.claim"),
        ("data.mountPath=/index", "data.mountPath"),
        ("networkPolicy.trainers=null", "trainers"),
        ("monitoring.alerts=true", "monitoring.podMonitor"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, named):
    result = helm("template", "batchserver", CHART, "--set", setting, values=REQUIRED)
    assert result.returncode == 1 and named in result.stderr.replace("/", "."), result.stderr


def test_a_release_name_that_no_service_can_have_is_refused():
    assert "the release's name" in helm("template", "1.data", CHART, values=REQUIRED).stderr


def served_shapes(resources, root, keep, monkeypatch):
    """Start a server's pod, and read an epoch with the credentials of the example trainer."""
    pod = Pod(resources, resources["Deployment", "batchserver"], root)
    server = keep(pod.run())
    server.wait_for(lambda: all(map(pod.passes, ("startupProbe", "livenessProbe", "readinessProbe"))))
    trainer = Pod(resources, examples()["Job", "trainer"], root)
    for name, value in trainer.environment().items():
        monkeypatch.setenv(name, trainer.local(value))
    with RemoteLoader(f"127.0.0.1:{pod.ports[50051]}", batch_size=4) as loader:
        return [batch["images"].shape for batch in loader]


def test_the_jobs_index_and_prepare_what_the_servers_serve(resources, tmp_path, keep, monkeypatch):
    write_image_folder(tmp_path / "photos/train", 2, 4)
    logs = []
    for job in jobs_in_order(resources):
        pod = Pod(resources, job, tmp_path)
        logs += [keep(pod.run(index)).finish() for index in range(job["spec"].get("completions", 1))]
    expected = ("0/2 is scanned", "1/2 is scanned", "8 records are prepared", "8 records, snap", "a batch of")
    assert all(text in log for text, log in zip(expected, logs, strict=True)), logs
    assert served_shapes(resources, tmp_path, keep, monkeypatch) == [(4, 3, 8, 8)] * 2


@pytest.mark.skipif(not find_weed(), reason=NO_WEED)
def test_the_data_and_the_index_may_be_in_a_bucket(tmp_path, keep, monkeypatch):
    s3 = keep(running_s3())
    url = s3.folder(write_image_folder(tmp_path / "photos", 2, 2))
    values = {
        "config": CONFIG.replace("/data/train", f'"{url}"').replace("prepared: /prepared/train", ""),
        "index": {"url": s3.folder()},
        "env": {"AWS_ENDPOINT_URL": s3.options["endpoint"], "AWS_REGION": REGION},
        "envSecrets": ["keys"],
    }
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    resources = rendered(REQUIRED | values) | {("Secret", "keys"): {"stringData": keys}}
    job = resources["Job", "batchserver-index"]
    assert "4 records, snapshot" in keep(Pod(resources, job, tmp_path).run()).finish()
    assert served_shapes(resources, tmp_path, keep, monkeypatch) == [(4, 3, 8, 8)]
