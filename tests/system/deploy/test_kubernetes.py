import configparser
import re
from urllib.parse import urlsplit

import yaml

from pd_proxy.connectors import CONNECTORS
from tests.system.deploy import launches
from tests.system.deploy.files import DEPLOY, MANUAL, ROOT, manifests, needs, read_yaml, run

PODS = {name: each["spec"]["template"] for name, each in manifests("Deployment").items()}


def containers(pod):
    spec = pod["spec"]
    return {each["name"]: each for each in (*spec.get("initContainers", ()), *spec["containers"])}


def ports(container):
    return {port["name"]: port["containerPort"] for port in container["ports"]}


def settings():
    return (launches.kubernetes()[name].parse() for name in ("pd-proxy", "dp-proxy", "join"))


@needs("kubectl")
def test_kustomize_builds_every_manifest_with_tagged_images():
    built = list(yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes").stdout))
    names = {(each["kind"], each["metadata"]["name"]) for each in built}
    for kind in ("Deployment", "Service", "PodDisruptionBudget", "ConfigMap", "NetworkPolicy"):
        assert {(kind, name) for name in manifests(kind)} <= names
    for pod in (each["spec"]["template"] for each in built if each["kind"] == "Deployment"):
        for container in containers(pod).values():
            assert ":" in container["image"]
            for source in container.get("envFrom", ()):
                assert ("ConfigMap", source["configMapRef"]["name"]) in names
        volumes = pod["spec"].get("volumes", ())
        for source in (it for one in volumes for it in launches.sources_of(one)):
            assert "configMap" not in source or ("ConfigMap", source["configMap"]["name"]) in names


def test_the_image_s_tag_is_the_version():
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(ROOT / "setup.cfg")
    images = read_yaml(DEPLOY / "kubernetes" / "kustomization.yaml")["images"]
    assert {"name": "lockstep", "newTag": setup["metadata"]["version"]} in images


def test_only_our_pods_reach_the_engines():
    policy = manifests("NetworkPolicy")["engines"]["spec"]
    ours, anyone = policy["ingress"]
    [guarded], [admitted] = (
        one["podSelector"]["matchExpressions"] for one in (policy, *ours["from"])
    )
    apps = {pod["metadata"]["labels"]["app"] for pod in PODS.values()} - {"valkey"}
    assert (set(guarded["values"]), set(admitted["values"])) == (apps - {"front-door"}, apps)
    assert anyone == {"ports": [{"port": ports(containers(PODS["decode"])["dp-proxy"])["http"]}]}


def test_the_front_doors_share_one_store_that_only_they_can_use():
    pd, _, _ = settings()
    url, store = urlsplit(pd.shared_state), containers(PODS["valkey"])["valkey"]
    command = [launches.expanded(it, launches.environment_of(store)) for it in store["command"]]
    assert command[-2:] == ["--requirepass", url.password] == ["--requirepass", "store-password"]
    service, labels = (
        manifests("Service")[url.hostname]["spec"],
        PODS["valkey"]["metadata"]["labels"],
    )
    assert (service["selector"], service["ports"][0]["port"]) == (labels, url.port)
    deployment = manifests("Deployment")["valkey"]["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
    policy = manifests("NetworkPolicy")["valkey"]["spec"]
    assert policy["podSelector"] == {"matchLabels": labels}
    doors = {"podSelector": {"matchLabels": PODS["front-door"]["metadata"]["labels"]}}
    assert policy["ingress"] == [{"from": [doors], "ports": [{"port": ports(store)["valkey"]}]}]


def test_the_manual_makes_every_secret_that_a_pod_reads():
    [made] = re.findall(r"^for name in (.*); do$", MANUAL.read_text(), re.MULTILINE)
    entries = (e for pod in PODS.values() for one in containers(pod).values() for e in one["env"])
    sources = (entry.get("valueFrom", {}).get("secretKeyRef") for entry in entries)
    assert {source["key"] for source in sources if source} == set(made.split())


def test_a_front_door_outlasts_its_place_in_the_service():
    pd, _, _ = settings()
    assert 0 < pd.drain_delay < pd.drain_timeout


def test_each_proxy_can_write_its_state():
    for role, name in (("front-door", "pd-proxy"), ("decode", "dp-proxy")):
        state_dir = str(launches.kubernetes()[name].parse().state_dir)
        mounts = containers(PODS[role])[name]["volumeMounts"]
        assert {"name": "state", "mountPath": state_dir} in mounts


def test_the_kubelet_can_update_the_config_file_in_place():
    assert not manifests("ConfigMap")["front-door"].get("immutable")
    for container in containers(PODS["front-door"]).values():
        for mount in container["volumeMounts"]:
            assert not mount.keys() & {"subPath", "subPathExpr"}


def test_the_tenants_keys_are_optional_and_in_the_volume_that_the_reloader_watches():
    [volume] = [one for one in PODS["front-door"]["spec"]["volumes"] if one["name"] == "config"]
    assert {"secret": {"name": "tenant-keys", "optional": True}} in launches.sources_of(volume)


def test_an_engine_gives_its_peers_the_pod_s_own_address():
    # vLLM's default is `localhost`.
    for role in ("prefill", "decode"):
        env = {entry["name"]: entry for entry in containers(PODS[role])["engine"]["env"]}
        source = env["VLLM_NIXL_SIDE_CHANNEL_HOST"]["valueFrom"]
        assert source == {"fieldRef": {"fieldPath": "status.podIP"}}


def test_nodes_find_front_doors_that_are_not_ready():
    pd, dp, join = settings()
    [address] = {*dp.pd_proxy, *join.proxy}
    service = manifests("Service")[address.host]["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert service["selector"] == PODS["front-door"]["metadata"]["labels"]
    # A headless Service maps no ports.
    assert address.port == pd.register_port


def test_the_ports_are_those_that_the_processes_bind():
    pd, dp, join = settings()
    prefill, decode = containers(PODS["prefill"]), containers(PODS["decode"])
    front_door = containers(PODS["front-door"])["pd-proxy"]
    assert ports(front_door) == {"http": pd.port, "register": pd.register_port}
    assert ports(decode["dp-proxy"]) == {
        "http": dp.port,
        "link": dp.link_port,
        "group": dp.group_port,
    }
    assert ports(prefill["engine"]) == {"http": join.engine.address.port}
    assert f"--port={join.engine.address.port}" in prefill["engine"]["command"]
    [rank] = dp.rank
    expected = {f"--port={rank.address.port}", f"--data-parallel-size={rank.dp_size}"}
    assert expected <= set(decode["engine"]["command"])


def test_both_ends_of_each_key_read_the_same_secret():
    pd, dp, join = (launches.kubernetes()[name].env for name in ("pd-proxy", "dp-proxy", "join"))
    cluster_key = pd["LOCKSTEP_PD_CLUSTER_KEY"]
    assert dp["LOCKSTEP_DP_CLUSTER_KEY"] == join["LOCKSTEP_JOIN_CLUSTER_KEY"] == cluster_key
    assert dp["LOCKSTEP_DP_ADMIN_KEY"] == pd["LOCKSTEP_PD_ADMIN_KEY"]
    assert dp["LOCKSTEP_DP_METRICS_KEY"] == pd["LOCKSTEP_PD_METRICS_KEY"] == "metrics-key"
    assert dp["LOCKSTEP_DP_API_KEY"] == pd["LOCKSTEP_PD_ENGINE_API_KEY"]


def test_no_container_is_root_or_has_a_key_written_out():
    assert manifests("Secret") == {}
    for pod in PODS.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        for container in containers(pod).values():
            assert container["image"] == "lockstep" or container["securityContext"]["runAsUser"]
            assert not [e for e in container["env"] if e["name"].endswith("_KEY") and "value" in e]


def test_engines_outlive_the_requests_that_need_them():
    [sidecar] = PODS["decode"]["spec"]["initContainers"]
    assert (sidecar["name"], sidecar["restartPolicy"]) == ("engine", "Always")
    pd, _, _ = settings()
    wait = launches.pre_stop_seconds(containers(PODS["prefill"])["engine"])
    grace = PODS["prefill"]["spec"]["terminationGracePeriodSeconds"]
    assert CONNECTORS[pd.connector].kv_lease < wait < grace
