"""The manifests: rendered and validated offline, and their pods' commands and probes run on loopback."""

import base64
import json
import re
import shutil
import ssl

import grpc
import psutil
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchclient import RemoteLoader, Tls
from batchserver.config.schema import ServerSettings
from support.certificates import Authority
from support.deploy import DEPLOY, Container, dockerfile_stages, run_tool
from support.images import write_image_folder
from support.servers import wait_until
from support.status import get, metrics

TOKEN = "open-sesame"
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
IMAGE = dict(dockerfile_stages()[-1])


def rendered(folder, fingerprint="auto", components=False):
    """Every resource by kind and name, after the edits that the docs ask for."""
    copy = shutil.copytree(DEPLOY / "kubernetes", folder / "kubernetes", dirs_exist_ok=True)
    (copy / "servers/token").write_text(f"{TOKEN}\n")
    file = copy / "servers/kustomization.yaml"
    text = file.read_text().replace("=FINGERPRINT", f"={fingerprint}")
    file.write_text(text.replace("# - ../components", "- ../components") if components else text)
    texts = [(copy / "volumes.yaml").read_text()]
    for part in ("index", "servers", "training"):
        result = run_tool("kubectl", "kustomize", copy / part)
        assert result.returncode == 0 and not result.stderr, result.stderr
        texts.append(result.stdout)
    return {(r["kind"], r["metadata"]["name"]): r for text in texts for r in yaml.safe_load_all(text)}


class Pod(Container):
    """What a kubelet would make of a workload's template. Claims are folders in `root`."""

    def __init__(self, resources, kind, name, root):
        self.resources, self.workload = resources, resources[kind, name]["spec"]
        spec = self.workload["template"]["spec"]
        (self.container,) = spec["containers"]
        self.port_names = {port["name"]: port["containerPort"] for port in self.container.get("ports", [])}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in self.container["volumeMounts"]}
        mounts = {
            path: root / volume.get("persistentVolumeClaim", {}).get("claimName", f"{name}-{volume['name']}")
            for path, volume in mounted.items()
        }
        super().__init__(mounts, self.port_names.values())
        for path, volume in mounted.items():
            mounts[path].mkdir(exist_ok=True)
            if "configMap" in volume:
                for key, text in resources["ConfigMap", volume["configMap"]["name"]]["data"].items():
                    (mounts[path] / key).write_text(self.local(text))
            if "secret" in volume:
                for key, text in resources["Secret", volume["secret"]["secretName"]]["data"].items():
                    (mounts[path] / key).write_bytes(base64.b64decode(text))

    def command(self, index=None):
        env = {"JOB_COMPLETION_INDEX": str(index)} if self.workload.get("completionMode") == "Indexed" else {}
        for source in self.container.get("envFrom", []):
            env |= self.resources["ConfigMap", source["configMapRef"]["name"]]["data"]
        for entry in self.container.get("env", []):
            # The one reference is to the pod's cores, of which this pod has one.
            env[entry["name"]] = entry.get("value", "1")
        words = self.container.get("command", json.loads(IMAGE["ENTRYPOINT"])) + self.container["args"]
        return [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in words], env

    def passes(self, name):
        probe = self.container[name]
        assert len({"grpc", "httpGet"} & probe.keys()) == 1
        try:
            if http := probe.get("httpGet"):
                # A kubelet neither checks a certificate nor has one.
                tls = ssl._create_unverified_context() if http["scheme"] == "HTTPS" else None
                return get(self.ports[self.port_names[http["port"]]], http["path"], tls=tls).status == 200
            with grpc.insecure_channel(f"127.0.0.1:{self.ports[probe['grpc']['port']]}") as channel:
                request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service", ""))
                answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=probe["timeoutSeconds"])
                return answer.status == answer.SERVING
        except (OSError, grpc.RpcError):
            return False


def start_server(resources, root, keep):
    """Its start is held up, as by a long indexing, until the probes have been tried."""
    pod, gate = Pod(resources, "Deployment", "batchserver", root), root / "gate"
    slow = f"datasets.slow.pipeline={{type: 'support.toys:Numbers', count: 4, open_gate: '{gate}'}}"
    job = keep(pod.start(*pod.command(), [slow]))
    job.wait_for(lambda: pod.passes("startupProbe"))
    assert [pod.passes(probe) for probe in PROBES] == [True, True, False]
    gate.touch()
    job.wait_for(lambda: all(map(pod.passes, PROBES)))
    return pod, job


def test_every_resource_fits_the_strict_schemas(tmp_path):
    every = [*rendered(tmp_path).values(), *rendered(tmp_path, components=True).values()]
    distinct = list({json.dumps(resource): resource for resource in every}.values())
    misspelt = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "typo"}, "spec": {"port": []}}
    text = yaml.safe_dump_all([*distinct, misspelt])
    lines = run_tool("kubernetes-validate", "--strict", "-k", "1.31", "-", input=text).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["INFO"] * len(distinct) + ["ERROR"], lines


def test_the_resources_fit_each_other(tmp_path):
    resources = rendered(tmp_path)
    spec = {kind: r["spec"] for (kind, name), r in resources.items() if name == "batchserver"}
    template, trainer = spec["Deployment"]["template"], resources["Job", "train"]["spec"]
    labels, (container,) = template["metadata"]["labels"], template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}

    assert spec["Service"]["clusterIP"] == "None" and spec["Service"]["selector"] == labels
    assert {port["targetPort"]: port["port"] for port in spec["Service"]["ports"]} == ports
    assert spec["PodDisruptionBudget"]["selector"] == spec["NetworkPolicy"]["podSelector"]
    assert spec["PodDisruptionBudget"]["selector"] == {"matchLabels": labels}
    (rule,) = [rule for rule in spec["NetworkPolicy"]["ingress"] if rule["ports"] == [{"port": "grpc"}]]
    assert (
        rule["from"][0]["podSelector"]["matchLabels"].items()
        <= trainer["template"]["metadata"]["labels"].items()
    )

    autoscaler = spec["HorizontalPodAutoscaler"]
    assert autoscaler["behavior"]["scaleDown"]["stabilizationWindowSeconds"] > 30 * 60
    assert "replicas" not in spec["Deployment"] and "cpu" in container["resources"]["requests"]
    assert template["spec"]["terminationGracePeriodSeconds"] > ServerSettings().drain_seconds + 2

    words = trainer["template"]["spec"]["containers"][0]["args"]
    assert f"--nnodes={trainer['completions']}" in words and trainer["parallelism"] == trainer["completions"]
    assert f"--master-addr=train-0.{trainer['template']['spec']['subdomain']}" in words
    assert resources["Service", trainer["template"]["spec"]["subdomain"]]["spec"]["clusterIP"] == "None"

    trainer_pod = trainer["template"]["spec"]
    mounts = {mount["mountPath"]: mount["name"] for mount in trainer_pod["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in trainer_pod["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"

    for (kind, _), resource in resources.items():
        if kind in ("Deployment", "Job"):
            pod = resource["spec"]["template"]["spec"]
            user, (each,) = pod["securityContext"], pod["containers"]
            assert user["runAsNonRoot"] and f"{user['runAsUser']}:{user['fsGroup']}" == IMAGE["USER"]
            assert each["image"] == container["image"]
            if each["securityContext"].get("readOnlyRootFilesystem"):
                writable = {mount["mountPath"] for mount in each["volumeMounts"] if not mount.get("readOnly")}
                assert {"/tmp", *re.findall(r"CACHE\w+=(/\w+)", IMAGE["ENV"])} <= writable


def test_index_pin_serve_train_on_two_nodes_and_drain(tmp_path, keep):
    write_image_folder(tmp_path / "batchserver-data/train", 8, 2)
    resources = rendered(tmp_path)
    scan, join = (Pod(resources, "Job", f"batchserver-{name}", tmp_path) for name in ("scan", "join"))
    count = scan.workload["completions"]
    for index, job in enumerate([keep(scan.start(*scan.command(index))) for index in range(count)]):
        assert f"part {index}/{count} is scanned" in job.finish()
    fingerprint = re.search(r"16 records, snapshot (\w+)", keep(join.start(*join.command())).finish())[1]

    write_image_folder(tmp_path / "batchserver-data/train", ["added_later"], 16)
    resources = rendered(tmp_path, fingerprint)
    pod, server = start_server(resources, tmp_path, keep)
    assert get(pod.ports[8080], "/metrics").status == 401

    train = Pod(resources, "Job", "train", tmp_path)

    def start_node(index, launcher):
        (program, *words), env = train.command(index)
        assert program == "torchrun"
        address = f"127.0.0.1:{pod.ports[50051]}"
        words = [w.replace("batchserver:50051", address) for w in words if not w.startswith("--master-")]
        return keep(train.start(["python", "-m", *launcher, *words], env, ["--steps=2"]))

    def listening_ports():
        sockets = psutil.Process(first.process.pid).net_connections()
        return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]

    first = start_node(0, ["support.torchrun"])
    first.wait_for(listening_ports)
    master = ["--master-addr=127.0.0.1", f"--master-port={listening_ports()[0]}"]
    start_node(1, ["torch.distributed.run", *master]).finish()
    assert "step 2  epoch 1" in first.finish()  # the 16 pinned images are one step of two ranks
    assert len(list(tmp_path.glob("train-checkpoints/step-000000002/*.distcp"))) == 2
    wait_until(lambda: metrics(pod.ports[8080], token=TOKEN)["clients"] == 2)

    server.process.terminate()
    assert "stopping" in json.loads(server.finish().splitlines()[-1])["message"]


def test_the_tls_component_keeps_its_probes(tmp_path, keep):
    write_image_folder(tmp_path / "batchserver-data/train", 2, 2)
    authority, resources = Authority(tmp_path), rendered(tmp_path, components=True)
    files = zip(
        ("tls.crt", "tls.key", "ca.crt"), (*authority.issue("batchserver"), authority.path), strict=True
    )
    resources["Secret", "batchserver-tls"] = {"data": {k: base64.b64encode(f.read_bytes()) for k, f in files}}
    pod, _ = start_server(resources, tmp_path, keep)
    tls = Tls(authority.path, *authority.issue("trainer"), server_name="batchserver")
    with RemoteLoader(f"127.0.0.1:{pod.ports[50051]}", batch_size=4, token=TOKEN, tls=tls) as loader:
        assert len(list(loader)) == 1
    assert get(pod.ports[8080], "/metrics", TOKEN, ssl._create_unverified_context()).status == 403
