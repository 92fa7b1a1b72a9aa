"""Prometheus in the sandbox, configured from the chart's PodMonitor and PrometheusRule.

The Prometheus Operator comes only as an image, so `scrape_config` translates the PodMonitor in its place.
"""

import base64
import contextlib
import json
import shlex
from collections.abc import Iterator
from typing import Any

from engines.kubernetes import Cluster
from engines.sandbox import Sandbox, wait_until

ADDRESS = "127.0.0.1:9090"
FOLDER = "/work/prometheus"


def define_operator_kinds(cluster: Cluster) -> None:
    for kind in ("PodMonitor", "PrometheusRule"):
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        cluster.create(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{plural}.{group}"},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
                },
            }
        )
    cluster.sandbox.run("kubectl wait --for=condition=Established --all customresourcedefinitions")


def scrape_config(cluster: Cluster, monitor: dict[str, Any]) -> dict[str, Any]:
    (endpoint,) = monitor["podMetricsEndpoints"]

    def secret_file(reference: dict[str, str]) -> str:
        path = f"{FOLDER}/{reference['key']}"
        content = cluster.get(f"secret/{reference['name']}")["data"][reference["key"]]
        cluster.sandbox.path(path).write_bytes(base64.b64decode(content))
        return path

    def target(pod: dict[str, Any]) -> dict[str, Any]:
        ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
        metadata = pod["metadata"]
        job = metadata["labels"][monitor["jobLabel"]]
        return {
            "targets": [f"{pod['status']['podIP']}:{ports[endpoint['port']]}"],
            "labels": {"namespace": metadata["namespace"], "pod": metadata["name"], "job": job},
        }

    selector = ",".join(f"{name}={value}" for name, value in monitor["selector"]["matchLabels"].items())
    tls = endpoint["tlsConfig"]
    return {
        "job_name": "podMonitor",
        "scheme": endpoint["scheme"],
        "metrics_path": endpoint["path"],
        "authorization": {"credentials_file": secret_file(endpoint["authorization"]["credentials"])},
        "tls_config": {"server_name": tls["serverName"], "ca_file": secret_file(tls["ca"]["secret"])},
        "static_configs": [target(pod) for pod in cluster.get(f"pods --selector {selector}")["items"]],
    }


class Prometheus:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def _api(self, path: str, options: str = "") -> Any:
        answer = json.loads(self._sandbox.run(f"curl --silent {options} http://{ADDRESS}/api/v1/{path}"))
        assert answer["status"] == "success", (options, answer)
        return answer["data"]

    def query(self, expression: str) -> list[float]:
        found = self._api("query", f"--data-urlencode {shlex.quote(f'query={expression}')}")
        return [float(series["value"][1]) for series in found["result"]]

    def alerts(self) -> list[dict[str, Any]]:
        return [rule for group in self._api("rules")["groups"] for rule in group["rules"]]


@contextlib.contextmanager
def running_prometheus(cluster: Cluster, release: str) -> Iterator[Prometheus]:
    sandbox = cluster.sandbox
    sandbox.path(FOLDER).mkdir()
    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "3s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [scrape_config(cluster, cluster.get(f"podmonitor/{release}")["spec"])],
    }
    rules = cluster.get(f"prometheusrule/{release}")["spec"]
    sandbox.path(f"{FOLDER}/rules.json").write_text(json.dumps(rules))
    sandbox.path(f"{FOLDER}/config.json").write_text(json.dumps(config))
    options = f"--config.file={FOLDER}/config.json --storage.tsdb.path={FOLDER}/data"
    with sandbox.daemon("prometheus", f"nice prometheus {options} --web.listen-address={ADDRESS}"):
        wait_until(lambda: sandbox.succeeds(f"curl --fail http://{ADDRESS}/-/ready"), "Prometheus", 120)
        yield Prometheus(sandbox)
