import itertools
import json
import re
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from engine_sim.scheduler import Collective
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port
from tests.support.rig import Rig
from tests.support.waiting import until
from tests.system.deploy.files import DEPLOY, MONITORING, ROOT, manifests, needs, read_yaml, run

API_KEY, METRICS_KEY = "k-clients", "k-prometheus"
RULES = [
    rule for group in read_yaml(MONITORING / "alerts.yml")["groups"] for rule in group["rules"]
]
DASHBOARD = [
    target["expr"]
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in panel.get("targets", ())
]
AUTOSCALING = [
    trigger["metadata"]["query"]
    for scaled in yaml.safe_load_all((DEPLOY / "keda" / "scaled-objects.yaml").read_text())
    for trigger in scaled["spec"]["triggers"]
]
SELECTOR = re.compile(r"(?<![\w:])((?:lockstep|process)_\w+)(?:\{([^}]*)\})?")


class Watched:
    """Proxies with keys, and one decode node that works and one that does not."""

    async def start(self, rig, usage_log):
        keys = ("--api-key", API_KEY, "--metrics-key", METRICS_KEY)
        # The usage log makes the proxy count for the tenant `default`.
        self.pd = await rig.pd(*keys, "--engine-api-key", API_KEY, "--usage-log", usage_log)
        prefiller = await rig.sim("prefill", pd_proxy=self.pd.register)
        node = await rig.dp(*keys, pd=self.pd)
        collective = Collective(2, 0.002)
        for _ in range(2):
            await rig.rank(node, collective, kv_sources=(prefiller.address,), cache_tokens=999)
        broken = await rig.dp(*keys, "--rank", f"{LOOPBACK}:{free_port()}", pd=self.pd)
        self.jobs = {"lockstep-pd": [self.pd], "lockstep-dp": [node, broken]}
        await until(self.is_serving)
        await until(self.knows_kv_use)
        await self.send_traffic()

    async def knows_kv_use(self):
        return any(
            one.name == "lockstep_kv_usage_ratio" for one in await self.samples("lockstep-pd")
        )

    async def is_serving(self):
        return (await self.pd.get("/health")).status == 200

    async def send_traffic(self):
        body = {"prompt": "hi", "stream": True}
        assert (await self.pd.post(body, headers=bearer(API_KEY))).status == 200

    async def samples(self, job):
        answer = await self.jobs[job][0].ask("GET", "/metrics", headers=bearer(METRICS_KEY))
        families = text_string_to_metric_families(answer.body.decode())
        return [sample for family in families for sample in family.samples]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
async def watched(tmp_path):
    # Not the `rig` fixture, which reads /status without a key.
    async with Rig(tmp_path) as rig:
        watched = Watched()
        await watched.start(rig, tmp_path / "usage.jsonl")
        yield watched


def matches(sample, name, matchers):
    # A state has a series only while a member is in it.
    return sample.name == name and all(
        label in sample.labels and (label == "state" or sample.labels[label] == value)
        for label, value in matchers
    )


async def test_every_series_that_a_query_selects_is_exported(watched):
    samples = {job: await watched.samples(job) for job in watched.jobs}
    queries = [*DASHBOARD, *(rule["expr"] for rule in RULES)]
    missing = set()
    for name, inside in SELECTOR.findall("\n".join(queries)):
        matchers = re.findall(r'(\w+)=~?"([^"]*)"', inside)
        wanted = {label: values.split("|") for label, values in matchers}
        for job in wanted.pop("job", samples):
            for values in itertools.product(*wanted.values()):
                labels = tuple(zip(wanted, values, strict=True))
                if not any(matches(sample, name, labels) for sample in samples[job]):
                    missing.add((job, name, labels))
    assert missing == set()


async def test_every_metric_that_the_docs_name_is_exported(watched):
    exported = {sample.name for job in watched.jobs for sample in await watched.samples(job)}
    exported |= {name.removesuffix("_bucket") for name in exported}
    text = "\n".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    named = set(re.findall(r"(?<![\w:])lockstep_(?!cli\b)\w*[a-z]\b", text))
    assert named
    assert named - exported == set()


def test_prometheus_looks_for_the_headless_services():
    for job in read_yaml(MONITORING / "prometheus.yml")["scrape_configs"]:
        assert job["authorization"]["credentials_file"].endswith("metrics-key")
        [lookup] = job["dns_sd_configs"]
        service = manifests("Service")[lookup["names"][0].partition(".")[0]]["spec"]
        assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
        assert lookup["port"] == service["ports"][0]["port"]


def test_keda_scales_the_engines_deployments():
    scaled = yaml.safe_load_all((DEPLOY / "keda" / "scaled-objects.yaml").read_text())
    names = {one["spec"]["scaleTargetRef"]["name"] for one in scaled}
    assert names == manifests("Deployment").keys() - {"front-door", "valkey"}


def test_every_alert_has_a_case_in_which_it_fires():
    cases = read_yaml(MONITORING / "alerts.test.yml")["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if "exp_alerts" in check}
    assert fired == {rule["alert"] for rule in RULES if "alert" in rule}


@needs("promtool")
def test_promtool_accepts_the_config_and_the_rules_pass_their_cases():
    run("promtool", "check", "config", "--syntax-only", "prometheus.yml", cwd=MONITORING)
    run("promtool", "check", "rules", "--lint-fatal", "alerts.yml", cwd=MONITORING)
    run("promtool", "test", "rules", "alerts.test.yml", cwd=MONITORING)


def start_prometheus(processes, jobs):
    """With our config, but faster, and with these proxies in place of a look-up."""
    key_file, config_file = processes.directory / "key", processes.directory / "prometheus.yml"
    key_file.write_text(METRICS_KEY)
    config = read_yaml(MONITORING / "prometheus.yml")
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [proxy.address for proxy in jobs[job["job_name"]]]}]
        job["authorization"]["credentials_file"] = str(key_file)
    config_file.write_text(yaml.safe_dump(config))
    port = free_port()
    flags = (
        f"--config.file={config_file}",
        f"--storage.tsdb.path={processes.directory / 'data'}",
        f"--web.listen-address={LOOPBACK}:{port}",
        "--scrape.discovery-reload-interval=100ms",
    )
    return processes.start("prometheus", ("prometheus", *flags), port)


@needs("prometheus")
async def test_a_real_prometheus_has_data_for_every_panel(watched):
    async with LocalCluster() as processes:
        prometheus = start_prometheus(processes, watched.jobs)
        await processes.wait_until(prometheus, "/api/v1/query?query=up")

        async def has_data(query):
            # Some panels are empty when all is well, so their filters are taken off.
            query = re.sub(r" (== 1|> 0)$", "", query.replace("$__rate_interval", "1m"))
            answer = await processes.get(prometheus, f"/api/v1/query?{urlencode({'query': query})}")
            assert answer["status"] == "success", (query, answer)
            return any(series["value"][1] != "NaN" for series in answer["data"]["result"])

        recorded = [rule["record"] for rule in RULES if "record" in rule]
        empty = {"sum(up) == 3", *DASHBOARD, *recorded, *AUTOSCALING}

        async def all_have_data():
            # Rates need requests between two scrapes.
            await watched.send_traffic()
            empty.difference_update([query for query in empty if await has_data(query)])
            return not empty

        try:
            await until(all_have_data, seconds=20)
        except AssertionError as error:
            error.add_note("\n".join(["No data:", *empty]))
            raise
        groups = (await processes.get(prometheus, "/api/v1/rules"))["data"]["groups"]
        assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
