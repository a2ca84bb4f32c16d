"""What a real API server makes of deploy/kubernetes."""

import json
import shutil

import pytest

from tests.system.deploy.files import DEPLOY, manifests

MANIFESTS = DEPLOY / "kubernetes"
APPLY = ("apply", "--validate=strict", "--kustomize")


@pytest.fixture(autouse=True)
def applied(kubectl):
    kubectl(*APPLY, MANIFESTS)


@pytest.fixture
def edited(tmp_path):
    def copy_with(name, old, new):
        copy = shutil.copytree(MANIFESTS, tmp_path / "kubernetes")
        text = (copy / name).read_text()
        assert old in text
        (copy / name).write_text(text.replace(old, new))
        return copy

    return copy_with


def generations(kubectl):
    """A Deployment's generation rises with every change that could replace its pods."""
    return {name: it["metadata"]["generation"] for name, it in kubectl.get("Deployment").items()}


@pytest.mark.parametrize(
    "kind", ["Deployment", "Service", "PodDisruptionBudget", "ConfigMap", "NetworkPolicy"]
)
def test_everything_is_accepted_without_a_warning(kubectl, kind):
    assert manifests(kind)
    assert manifests(kind).keys() <= kubectl.get(kind).keys()


@pytest.mark.parametrize("name", manifests("Deployment"))
def test_a_restricted_namespace_admits_the_pod(kubectl, name):
    # Admission, and some of the validation, happen only when a pod is created.
    template = kubectl.get("Deployment")[name]["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": template["spec"]}
    kubectl("create", "--dry-run=server", "--filename=-", text=json.dumps(pod))


def test_the_server_keeps_the_fields_that_order_a_shutdown(kubectl):
    # It silently drops a field whose feature is turned off.
    pods = {name: it["spec"]["template"]["spec"] for name, it in kubectl.get("Deployment").items()}
    assert pods["decode"]["initContainers"][0]["restartPolicy"] == "Always"
    [hooks] = (it["lifecycle"] for it in pods["prefill"]["containers"] if "lifecycle" in it)
    assert hooks["preStop"]["sleep"]["seconds"]


def test_a_change_of_settings_replaces_no_pod(kubectl, edited):
    before = generations(kubectl)
    kubectl(*APPLY, edited("front-door-config.yaml", "policy: auto", "policy: barrier"))
    [volume] = (
        it
        for it in kubectl.get("Deployment")["front-door"]["spec"]["template"]["spec"]["volumes"]
        if it["name"] == "config"
    )
    mounted = kubectl.get("ConfigMap")[volume["projected"]["sources"][0]["configMap"]["name"]]
    assert "decode-policy: barrier" in mounted["data"]["pd-proxy.yaml"]
    assert generations(kubectl) == before


def test_a_change_of_model_replaces_only_the_engines(kubectl, edited):
    before = generations(kubectl)
    kubectl(*APPLY, edited("kustomization.yaml", "MODEL=", "MODEL=other-"))
    changed = {name for name, now in generations(kubectl).items() if now != before[name]}
    assert changed == {"prefill", "decode"}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("readinessProbe:", "readynessProbe:", "unknown field"),
        ("{name: state, emptyDir", "{name: other, emptyDir", 'Not found: "state"'),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "PodSecurity"),
        ("kubernetes.io/hostname", "failure-domain.beta.kubernetes.io/zone", "deprecated"),
    ],
    ids=["misspelt-field", "missing-volume", "not-restricted", "only-a-warning"],
)
def test_a_broken_manifest_fails(kubectl, edited, old, new, complaint):
    result = kubectl.attempt(*APPLY, edited("front-door.yaml", old, new), "--dry-run=server")
    assert result.returncode != 0
    assert complaint in result.stderr
