"""A Kubernetes cluster of one node in the sandbox, made of plain processes and containerd.

It has no kube-proxy, since the chart's Service is headless, and nothing in it enforces network policies.
"""

import contextlib
import json
import secrets
import shlex
from collections.abc import Iterator
from typing import Any

from engines.sandbox import NODE_ADDRESS, Sandbox, wait_until

# Images are loaded under this name, and never pulled.
REGISTRY = "registry.example.com"
FOLDER = "/work/kubernetes"
KUBECONFIG = "/root/.kube/config"
SOCKET = "/run/kubernetes/containerd.sock"
CTR = f"ctr --address {SOCKET} --namespace k8s.io"

CONTAINERD = f"""
version = 2
state = "/run/kubernetes/containerd"
grpc.address = "{SOCKET}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{REGISTRY}/pause:1"
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{FOLDER}/cni"}}
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "cni0",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.98.0.0/24"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [NODE_ADDRESS],
    "clusterDomain": "cluster.local",
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "makeIPTablesUtilChains": False,
    # The disk is the machine's, so how full it is says nothing about this node.
    "evictionHard": {"nodefs.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
}
# Answers are cached for 30 s, as kubeadm configures it.
COREFILE = f""".:53 {{
    bind {NODE_ADDRESS}
    kubernetes cluster.local {{
        kubeconfig {KUBECONFIG}
        ttl 30
    }}
    cache 30
}}
"""
# The kubelet starts only if it reads these values. Plain files in the sandbox give them, so the kernel keeps
# its own.
EXPECTED_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}

_CONTROLLER = f"--kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0"
CONTROL_PLANE = {
    "etcd": "etcd --data-dir=/run/kubernetes/etcd",
    "kube-apiserver": f"kube-apiserver --etcd-servers=127.0.0.1:2379 --advertise-address={NODE_ADDRESS} "
    f"--tls-cert-file={FOLDER}/cert --tls-private-key-file={FOLDER}/key --token-auth-file={FOLDER}/tokens "
    f"--service-account-key-file={FOLDER}/cert --service-account-signing-key-file={FOLDER}/key "
    "--service-account-issuer=https://node --service-cluster-ip-range=10.97.0.0/24 --authorization-mode=RBAC",
}
OTHER_PARTS = {
    "kube-controller-manager": f"kube-controller-manager {_CONTROLLER} --root-ca-file={FOLDER}/cert",
    "kube-scheduler": f"kube-scheduler {_CONTROLLER}",
    "containerd": f"containerd --config {FOLDER}/containerd.toml",
    "kubelet": f"kubelet --config={FOLDER}/kubelet.json --kubeconfig={KUBECONFIG} --node-ip={NODE_ADDRESS}",
    "coredns": f"coredns -conf {FOLDER}/Corefile",
}


class Cluster:
    """Commands act on the current namespace."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def create(self, *resources: dict[str, Any]) -> None:
        self.sandbox.run("kubectl create --filename -", input="\n".join(map(json.dumps, resources)))

    def get(self, what: str) -> Any:
        return json.loads(self.sandbox.run(f"kubectl get --output json {what}"))

    def load(self, *images: str) -> None:
        """Copy images from Docker to the node, as if they had been pulled from `REGISTRY`."""
        names = " ".join(f"{REGISTRY}/{image}" for image in images)
        for image in images:
            self.sandbox.run(f"docker tag {image} {REGISTRY}/{image}")
        self.sandbox.run(f"docker save {names} | {CTR} images import - && docker rmi {names}")

    def kill(self, pod: dict[str, Any]) -> None:
        """Kill the pod's container without warning, as the kernel does when it runs out of memory."""
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        self.sandbox.run(f"{CTR} tasks kill --all --signal KILL {shlex.quote(container)}")


def _configure(sandbox: Sandbox) -> None:
    token = secrets.token_hex()
    files = {
        "tokens": f"{token},admin,admin,system:masters\n",
        "containerd.toml": CONTAINERD,
        "cni/pods.conf": json.dumps(NETWORK),
        "kubelet.json": json.dumps(KUBELET),
        "Corefile": COREFILE,
    }
    sandbox.path(f"{FOLDER}/cni").mkdir(parents=True)
    for name, text in files.items():
        sandbox.path(f"{FOLDER}/{name}").write_text(text)
    sandbox.run(f"""
        cd {FOLDER}
        openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=node -addext subjectAltName=DNS:node \
            -keyout key -out cert
        kubectl config set-cluster node --server=https://node:6443 --certificate-authority=cert --embed-certs
        kubectl config set-credentials admin --token={token}
        kubectl config set-context node --cluster=node --user=admin
        kubectl config use-context node

        # Docker has made the sandbox's firewall drop what it forwards.
        iptables --append FORWARD --in-interface cni0 --jump ACCEPT

        mkdir pause && cp /bin/busybox pause/sleep
        tar -cC pause . | docker import --change 'ENTRYPOINT ["/sleep", "infinity"]' - pause:1
    """)
    for name, value in EXPECTED_SYSCTLS.items():
        sandbox.run(f"file=$(mktemp); echo {value} > $file; mount --bind -o ro $file /proc/sys/{name}")


@contextlib.contextmanager
def running_cluster(sandbox: Sandbox, *images: str) -> Iterator[Cluster]:
    """Docker must be running, and have the images."""
    cluster = Cluster(sandbox)
    _configure(sandbox)
    with contextlib.ExitStack() as stack:
        for name, command in CONTROL_PLANE.items():
            stack.enter_context(sandbox.daemon(name, f"nice {command}"))
        wait_until(lambda: sandbox.succeeds("kubectl get --raw /readyz"), "the API server")
        for name, command in OTHER_PARTS.items():
            stack.enter_context(sandbox.daemon(name, f"nice {command}"))
        wait_until(lambda: sandbox.succeeds(f"{CTR} version"), "containerd")
        cluster.load("pause:1", *images)
        wait_until(lambda: sandbox.succeeds("kubectl wait --for=condition=Ready node/node"), "the kubelet")
        yield cluster
