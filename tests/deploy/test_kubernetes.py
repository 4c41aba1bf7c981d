"""The manifests against Kubernetes' schemas, the commands and each other. No cluster is involved."""

import os
import shutil
import subprocess

import kubernetes_validate
import pytest
import typer.main
import yaml

from tests.deploy.files import ROOT, entrypoint
from trunkline_cli.main import app
from trunkline_runtime.config import load_config

FOLDER = ROOT / "deploy/kubernetes"
OLDEST_VERSION = "1.30"
NAME = "app.kubernetes.io/name"
SERVICES = ["edge", "toolbroker", "inference"]

FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
RESOURCES = [resource for file in FILES for resource in yaml.safe_load_all((FOLDER / file).read_text())]


def specs(*kinds):
    return {each["metadata"]["name"]: each["spec"] for each in RESOURCES if each["kind"] in kinds}


WORKLOADS = specs("Deployment", "StatefulSet")
PODS = {name: spec["template"]["spec"] for name, spec in WORKLOADS.items()}
CONTAINERS = {name: pod["containers"][0] for name, pod in PODS.items()}


def options(name):
    """As the real command line parses them."""
    [command] = entrypoint(f"{name}/Dockerfile")
    return (
        typer.main.get_command(app)
        .commands[command]
        .make_context(command, [*CONTAINERS[name]["args"]])
        .params
    )


def test_every_file_is_applied_and_fits_the_strict_schemas():
    assert {*FILES, "kustomization.yaml"} == {file.name for file in FOLDER.glob("*.yaml")}
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, OLDEST_VERSION, strict=True)


@pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not installed")
def test_kustomize_gives_each_service_its_image_and_the_configuration():
    built = subprocess.check_output(
        ["kubectl", "kustomize", FOLDER], env=os.environ | {"KUBECONFIG": os.devnull}
    )
    resources = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}
    [config] = [name for kind, name in resources if kind == "ConfigMap"]
    assert "Secret" not in {kind for kind, _ in resources}
    for kind, name in [("Deployment", "edge"), ("StatefulSet", "toolbroker"), ("StatefulSet", "inference")]:
        pod = resources[kind, name]["spec"]["template"]["spec"]
        assert f"/trunkline-{name}:" in pod["containers"][0]["image"]
        assert {"name": "config", "configMap": {"name": config}} in pod["volumes"]


@pytest.mark.parametrize("name", ["toolbroker", "inference"])
def test_the_edge_calls_the_port_that_a_service_listens_and_is_probed_on(name):
    port, service = int(options(name)["listen"].rpartition(":")[2]), specs("Service")[name]
    assert f"{name}:{port}" in [options("edge")["toolbroker"], *options("edge")["worker"]]
    assert service["ports"][0]["port"] == port
    assert service["selector"] == WORKLOADS[name]["template"]["metadata"]["labels"]
    assert (service.get("clusterIP") == "None") == (name == "inference")
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert CONTAINERS[name][probe]["grpc"] == {"port": port}


@pytest.mark.parametrize("name", ["toolbroker", "inference"])
def test_prometheus_is_sent_and_admitted_to_the_port_that_has_the_metrics(name):
    port = int(options(name)["metrics_port"])
    assert WORKLOADS[name]["template"]["metadata"]["annotations"]["prometheus.io/port"] == str(port)
    assert specs("NetworkPolicy")["monitoring-to-metrics"]["ingress"][0]["ports"] == [{"port": port}]


def test_several_edges_share_postgresql_and_no_pod_is_killed_while_it_drains():
    config = load_config(FOLDER / "trunkline.toml")
    assert WORKLOADS["edge"]["replicas"] > 1
    assert f"@postgres:{specs('Service')['postgres']['ports'][0]['port']}/" in config.store.url
    extra = {"edge": CONTAINERS["edge"]["lifecycle"]["preStop"]["sleep"]["seconds"], "inference": 60}
    for name in SERVICES:
        assert PODS[name]["terminationGracePeriodSeconds"] > config.services.drain_seconds + extra.get(
            name, 0
        )


@pytest.mark.parametrize("name", PODS)
def test_a_pod_is_restricted_and_mounts_only_what_it_has(name):
    pod, container = PODS[name], CONTAINERS[name]
    assert pod["securityContext"]["runAsNonRoot"] and not pod["automountServiceAccountToken"]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert container["securityContext"]["allowPrivilegeEscalation"] is False
    claims = [claim["metadata"] for claim in WORKLOADS[name].get("volumeClaimTemplates", [])]
    assert {each["name"] for each in container["volumeMounts"]} == {
        each["name"] for each in pod["volumes"] + claims
    }


def test_a_service_gets_only_the_secrets_that_it_needs():
    keys = {
        name: {each["valueFrom"]["secretKeyRef"]["key"] for each in container["env"] if "valueFrom" in each}
        for name, container in CONTAINERS.items()
    }
    assert keys == {
        "edge": {"api-key", "service-secret", "postgres-password"},
        "toolbroker": {"service-secret"},
        "inference": {"service-secret"},
        "postgres": {"postgres-password"},
    }


def selects(selector, name):
    names = [each["values"] for each in selector.get("matchExpressions", [])]
    return selector.get("matchLabels", {}).get(NAME, name) == name and all(name in each for each in names)


def test_only_the_edge_reaches_the_other_pods():
    policies = [policy for policy in specs("NetworkPolicy").values() if "Ingress" in policy["policyTypes"]]

    def reaches(source, target):
        port = {"port": specs("Service")[target]["ports"][0]["port"]}
        own = [policy for policy in policies if selects(policy["podSelector"], target)]
        rules = [rule for policy in own for rule in policy.get("ingress", []) if port in rule["ports"]]
        peers = [peer for rule in rules for peer in rule.get("from", [{"podSelector": {}}])]
        return not own or any(selects(peer["podSelector"], source) for peer in peers)

    for target in PODS:
        sources = [source for source in [*PODS, "stranger"] if reaches(source, target)]
        assert sources == ([*PODS, "stranger"] if target == "edge" else ["edge"])
