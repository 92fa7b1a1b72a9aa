"""The Helm chart on a real kubelet."""

import json
import math
import re

import pytest

from engines.helm import EXAMPLES, SERVERS, TRIAL, Operator, Trainer, resource
from engines.kubernetes import REGISTRY, running_cluster
from engines.prometheus import define_operator_kinds, running_prometheus
from engines.sandbox import wait_until


@pytest.fixture(scope="module")
def cluster(sandbox, server_image, trainer_image):
    with running_cluster(sandbox, server_image, trainer_image) as running:
        # As with most clouds' classes, a claim stays pending until a pod uses it.
        keys = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
        running.create(resource("StorageClass", "default", "storage.k8s.io/v1", **keys))
        sandbox.run("kubectl annotate storageclass default storageclass.kubernetes.io/is-default-class=true")
        yield running


@pytest.fixture
def operator(cluster):
    operator = Operator(cluster)
    yield operator
    # pytest shows this if the check has failed.
    print(operator.attempt("kubectl get pods,events; kubectl logs --selector job-name --prefix").stdout)
    operator.run(f"kubectl delete namespace {operator.namespace}")


def test_three_commands_lead_to_a_trainer_that_receives_batches(operator):
    operator.add_volume("batchserver-index")
    assert len(TRIAL.splitlines()) == 3
    assert re.search(r"^step 100 .* loss \d", operator.run(TRIAL), re.MULTILINE)

    operator.add_claim("train-checkpoints")
    example = (EXAMPLES / "two-trainers.yaml").read_text().replace("--steps=1000", "--steps=10")
    operator.sandbox.run(
        "kubectl create --filename -", input=example.replace("image: ", f"image: {REGISTRY}/")
    )
    operator.run("kubectl wait --for=condition=complete --timeout=10m job/train")
    saved = operator.folder / "train-checkpoints/step-000000010"
    assert {file.name for file in saved.iterdir()} == {".metadata", "__0_0.distcp", "__1_0.distcp"}


def test_training_is_undisturbed_by_a_killed_server_new_data_an_upgrade_and_a_reinstall(operator):
    operator.add_volume("batchserver-index")
    operator.add_photos()
    operator.run("cp -r photos photos-at-first")
    operator.install()
    first, second = operator.ready_servers(2).values()
    trainer = Trainer(operator)
    trainer.advance()

    operator.cluster.kill(first)
    trainer.advance()
    restarted = operator.ready_servers(2)[first["metadata"]["name"]]
    assert restarted["status"]["containerStatuses"][0]["restartCount"] == 1

    # A server that starts after files were added must agree with the others, or new jobs could not start.
    operator.add_four_photos()
    operator.run(f"kubectl delete pod {second['metadata']['name']}")
    before = operator.ready_servers(2)
    assert Trainer(operator, steps=1).finish()[0] == "records 60"

    operator.write_config(source={"type": "folder", "root": "/data/trian"})
    assert "/data/trian" in operator.failed_install()
    # Only a process that opens the pipeline finds this mistake.
    texts = {
        "type": "recipe",
        "batch": {"ids": {"text": None, "default": "a photo", "tokenizer": "/data/none"}},
    }
    operator.write_config(pipeline=texts)
    assert "batchserver-check" in (output := operator.failed_install()) and "batchserver: error" in output
    assert operator.ready_servers(2).keys() == before.keys()

    operator.write_config()
    operator.install()
    assert not operator.ready_servers(2).keys() & before.keys()
    assert "64 records" in operator.run("kubectl logs job/batchserver-index")
    trainer.advance()
    with_new_data = operator.undisturbed(20)
    assert with_new_data[0] == "records 64" and Trainer(operator, steps=20).finish() == with_new_data

    operator.run("helm uninstall batchserver --wait")
    wait_until(lambda: not operator.cluster.get(SERVERS)["items"], "the servers to end")
    operator.install()
    trainer.advance()

    lines = trainer.finish()
    assert lines == operator.undisturbed(len(lines) - 1, "photos-at-first")
    print(f"{len(lines) - 1} equal batches")


def test_several_pods_index_and_prepare_and_a_rollback_returns_to_the_earlier_copy(operator):
    operator.add_photos()
    operator.add_claim("copy")
    operator.write_config(prepared="/prepared/train")
    options = (
        "--set index.parts=2,prepare.enabled=true,prepare.claim=copy,prepare.parts=2 "
        "--set autoscaling.enabled=false,servers.replicas=1,servers.minReadySeconds=0"
    )
    assert "no PersistentVolumeClaim named cpoy" in operator.failed_install(f"{options},prepare.claim=cpoy")

    # Like NFS, this volume ignores fsGroup.
    operator.add_volume("batchserver-index", "hostPath")
    operator.run("chown 1234 batchserver-index")
    assert "Permission denied" in operator.failed_install(options)
    options += ",podSecurityContext.runAsUser=1234"
    operator.install(options)
    at_first = operator.undisturbed(20)

    operator.add_four_photos()
    operator.install(options)
    operator.ready_servers(1)
    log = operator.run("kubectl logs --selector job-name=batchserver-prepare")
    assert sum(map(int, re.findall(r"\((\d+) new", log))) == 4  # Each part reports its own.
    assert Trainer(operator, steps=20).finish() == operator.undisturbed(20) != at_first

    operator.run("rm -r photos/train && helm rollback batchserver --wait")
    operator.ready_servers(1)
    assert Trainer(operator, steps=20).finish() == at_first


def dashboard_queries(dashboard, namespace):
    """Return the queries of the panels and of the variables, with the variables filled in as Grafana does."""
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    # `unless` drops the series that lack the variable's label.
    variables = [
        re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1) unless on (\2) vector(0)", each["query"])
        for each in dashboard["templating"]["list"]
        if each["type"] == "query"
    ]
    values = {"namespace": namespace, "job": "batchserver", "__rate_interval": "1m"}
    return [re.sub(r"\$(\w+)", lambda name: values[name[1]], query) for query in panels + variables]


def test_prometheus_scrapes_and_answers_every_query_of_the_dashboard_and_the_alerts(operator):
    define_operator_kinds(operator.cluster)
    operator.add_volume("batchserver-index")
    operator.add_photos()
    operator.install(
        "--set monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true "
        "--set autoscaling.enabled=false,servers.minReadySeconds=0"
    )
    dashboard = json.loads(
        operator.cluster.get("configmap/batchserver-dashboard")["data"]["batchserver.json"]
    )
    trainer = Trainer(operator)
    trainer.advance()
    with running_prometheus(operator.cluster, "batchserver") as prometheus:
        wait_until(lambda: prometheus.query("sum_over_time(up[1m]) >= bool 4") == [1, 1], "four scrapes", 120)
        queries = dashboard_queries(dashboard, operator.namespace)
        answers = {query: prometheus.query(query) for query in queries}
        assert not [query for query, values in answers.items() if not any(map(math.isfinite, values))]
        assert answers[queries[0]][0] > 0  # Samples per second.

        alerts = prometheus.alerts()
        assert [(alert["health"], alert["state"]) for alert in alerts] == [("ok", "inactive")] * 6
        # An alert with a misspelt name or label would also be inactive.
        for alert in alerts:
            selectors = re.findall(r"\w+\{.*?\}", alert["query"])
            assert selectors and all(map(prometheus.query, selectors)), alert["query"]
        print(f"{len(queries)} queries of the dashboard, {len(alerts)} alerts")

        trainer.finish()
        operator.run("kubectl scale deployment/batchserver --replicas=0")
        wait_until(
            lambda: (
                {alert["name"] for alert in prometheus.alerts() if alert["state"] != "inactive"}
                == {"BatchserverNoReadyServer", "BatchserverServerNotReady"}
            ),
            "the alerts of a fleet that is down",
            180,
        )
