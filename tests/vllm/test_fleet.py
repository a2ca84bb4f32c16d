"""One front door serves a NIXL model, a plain one and an embedding model."""

import asyncio
import contextlib
import itertools
import json
import signal
import sys
from types import SimpleNamespace

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, RESPONSES, ROUTES, Client, bearer
from tests.support.waiting import until
from tests.vllm.doors import cluster_for, with_one_and_two_doors
from tests.vllm.engines import START_SECONDS, metric, nixl, start_engine, story

pytestmark = pytest.mark.asyncio(loop_scope="session")

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
PATIENCE = 300
# Each is a model, a route and a body.
WORK = [
    ("smol", COMPLETIONS, question(COMPLETIONS, story("baker"), 16, stream=True)),
    ("smol", RESPONSES, question(RESPONSES, "Name a river.", 16, stream=True)),
    ("plain", CHAT, question(CHAT, "Name a city.", 16)),
    ("mini", "/v1/embeddings", {"input": ["A river runs."]}),
]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def engines():
    async with LocalCluster() as cluster:
        pooling = ("--served-model-name", "mini", "--runner", "pooling", "--max-model-len", 256)
        engines = SimpleNamespace(
            prefiller=start_engine(cluster, "prefiller", nixl("kv_producer"), env=DEV_MODE),
            decoder=start_engine(cluster, "decoder", nixl("kv_consumer"), env=DEV_MODE),
            plain=start_engine(cluster, "plain", None, ("--served-model-name", "plain"), DEV_MODE),
            embedder=start_engine(cluster, "embedder", None, pooling, DEV_MODE, EMBEDDER),
        )
        for engine in vars(engines).values():
            await cluster.wait_until(engine, seconds=START_SECONDS)
        yield engines


@pytest.fixture
def door_count():
    return 1


@pytest_asyncio.fixture(loop_scope="session")
async def fleet(engines, door_count, tmp_path):
    """The decoder and the embedder are each behind a DP proxy."""
    config = {
        "deployments": {
            "split": {"prefill": engines.prefiller.address},
            "plain": {"connector": "none", "decode": engines.plain.address},
            "embeddings": {"connector": "none"},
        }
    }
    path = tmp_path / "lockstep.yaml"
    path.write_text(json.dumps(config))
    async with cluster_for(door_count) as (cluster, sharing):
        doors = [cluster.pd_proxy("--config", path, *sharing) for _ in range(door_count)]
        flags = [f"--pd-proxy=127.0.0.1:{door.register_port}" for door in doors[1:]]
        flags += [*sharing[2:], "--independent"]
        for name, engine in (("split", engines.decoder), ("embeddings", engines.embedder)):
            cluster.dp_proxy(doors[0], *flags, "--deployment", name, "--rank", engine.address)
        for door in doors:
            await cluster.wait_until(
                door, "/status", lambda status: all(one["serving"] for one in status["deployments"])
            )
        clients = [Client(cluster.http, door.port) for door in doors]
        processes = [door.process for door in doors]
        yield SimpleNamespace(
            processes=processes, doors=clients, pd=clients[0], config=config, path=path
        )


def content(answer):
    assert answer.status == 200, answer.body
    if not answer.streamed and "data" in answer.json:
        return pytest.approx(answer.json["data"][0]["embedding"], abs=1e-4)
    return answer.texts


@contextlib.asynccontextmanager
async def under_load(doors, single, embedder):
    """Keep one request of each kind open, at the doors in turn. Yield a way to wait for more."""
    done, is_over = [0] * len(WORK), False

    async def work(number, model, path, body):
        source, name = (embedder, model) if model == "mini" else (single, "smol")
        right = content(await source.post(body | {"model": name}, path))
        while not is_over:
            pd = doors[(number + done[number]) % len(doors)]
            got = content(await pd.post(body | {"model": model}, path))
            assert getattr(got, "expected", got) == right
            done[number] += 1
            await asyncio.sleep(0.2)

    async def more():
        before = list(done)
        await until(lambda: all(a > b + 1 for a, b in zip(done, before, strict=True)), PATIENCE)

    async with asyncio.TaskGroup() as group:
        for number, one in enumerate(WORK):
            group.create_task(work(number, *one))
        await more()
        yield more
        await more()
        is_over = True


async def check(pd):
    command = (sys.executable, "-m", "lockstep_cli", "check", pd.url, "--json")
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    report = json.loads((await process.communicate())[0])
    return process.returncode, {one["name"]: one for one in report["deployments"]}


@with_one_and_two_doors
async def test_reloads_and_pauses_under_load_lose_nothing(fleet, engines, single):
    """With two doors, one is told to pause and the other to resume."""
    pd, other = fleet.doors[0], fleet.doors[-1]
    direct = {name: Client(pd.http, engine.port) for name, engine in vars(engines).items()}
    async with under_load(fleet.doors, single, direct["embedder"]) as more:
        fleet.config |= {"decode-policy": "least-tokens", "max-per-rank": 1, "alias": "o=smol"}
        fleet.path.write_text(json.dumps(fleet.config))
        for process, door in zip(fleet.processes, fleet.doors, strict=True):
            process.send_signal(signal.SIGHUP)
            await door.until_status(lambda status: status["config"]["reloads"] == 1)
            assert (await door.get("/v1/models/o")).status == 200
        await more()

        for query in ("", "?mode=keep&clear_cache=false"):
            paused = await pd.post(b"", f"/pause{query}")
            assert paused.json["success"], paused.json
            assert (await other.get("/is_paused")).json["is_paused"]
            for engine in direct.values():
                assert (await engine.get("/is_paused")).json == {"is_paused": True}
            await pd.until_status(
                lambda status: status["oldest_request"] and status["oldest_request"]["seconds"] > 6
            )
            assert (await other.post(b"", "/resume")).json["success"]
            await more()

        status, report = await check(pd)
        assert (status, report["split"]["kv_moved"]) == (0, 1), report
    assert (await pd.status())["recovery"]["kv_stranded"] == 0
    assert await metric([direct["prefiller"]], "nixl_num_kv_expired_reqs_total") == 0


@with_one_and_two_doors
async def test_a_stream_that_a_pause_aborts_ends_in_an_error(fleet, engines):
    """With two doors, the streams are not at the one that is told."""
    pd, told = fleet.doors[0], fleet.doors[-1]
    long = {"model": "smol", "ignore_eos": True}
    paths = (COMPLETIONS, RESPONSES)
    streams = [pd.posting(question(path, "Count.", 1500, True) | long, path) for path in paths]
    decoder = Client(pd.http, engines.decoder.port)

    async def are_running():
        return await metric([decoder], "num_requests_running") == len(paths)

    await until(are_running, PATIENCE)
    await pd.until_status(lambda status: not status["kv_leases"])
    assert (await told.post(b"", "/pause?mode=abort")).json["success"]
    assert (await told.post(b"", "/resume")).json["success"]
    for answer in await asyncio.gather(*streams):
        assert b'"error"' in answer.body
        assert b"[DONE]" not in answer.body
        assert b"response.completed" not in answer.body
    assert (await pd.status())["recovery"]["resumes"] == 0


async def test_tenants_share_no_cache(fleet, engines):
    fleet.config["tenants"] = {name: {"keys": name} for name in "ab"}
    fleet.path.write_text(json.dumps(fleet.config))
    assert (await fleet.pd.post(b"", "/reload")).status == 200
    for path in ROUTES:
        body = question(path, story(f"secret {path}"), 2, model="smol")
        cached = [(await fleet.pd.post(body, path, bearer(name))).cached_tokens for name in "aba"]
        assert [bool(count) for count in cached] == [False, False, True], path
    embedded = await fleet.pd.post({"model": "mini", "input": "a"}, "/v1/embeddings", bearer("a"))
    assert embedded.status == 200
    body = {"model": "plain", "query": "a", "items": ["b"], "label_token_ids": [41]}
    assert (await fleet.pd.post(body, "/generative_scoring", bearer("a"))).status == 200
    # This route ignores the salt, but the embedder has no cache that could be probed.
    metrics = await Client(fleet.pd.http, engines.embedder.port).get("/metrics")
    assert b'enable_prefix_caching="False"' in metrics.body
    served = await fleet.pd.post({"model": "mini", "texts": ["a"]}, "/v2/embed", bearer("a"))
    assert served.status == 200


async def test_the_check_passes_and_then_names_each_wrong_setup(fleet, engines, single):
    pd = fleet.pd
    status, report = await check(pd)
    found = [finding for one in report.values() for finding in one["findings"]]
    assert (status, ["--enable-scale-out" in one["cure"] for one in found]) == (0, [True] * 2)

    split = fleet.config["deployments"]["split"]
    without_kv_config = split | {"decode": single.address}
    wrong_connector = split | {"connector": "offloading"}
    for keys, culprit in ((without_kv_config, single), (wrong_connector, engines.decoder)):
        fleet.config["deployments"]["split"] = keys
        fleet.path.write_text(json.dumps(fleet.config))
        assert (await pd.post(b"", "/reload")).status == 200
        status, report = await check(pd)
        [finding] = [one for one in report["split"]["findings"] if one["kind"] != "ability"]
        assert (status, finding["kind"]) == (1, "kv_not_pulled")
        assert culprit.address in finding["member"] + finding["problem"]

        # In service, it shows without a check.
        for number in itertools.count():
            assert number < 40
            body = question(COMPLETIONS, story(f"{culprit.port} {number}"), 2, model="smol")
            assert (await pd.post(body)).status == 200
            if found := (await pd.status())["deployments"][0]["findings"]:
                assert [one["kind"] for one in found] == ["kv_not_pulled"]
                break
