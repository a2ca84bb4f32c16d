import asyncio
import itertools
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import question, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, ROUTES
from tests.support.waiting import until
from tests.system.fleet.parts import plain, split
from tests.system.tenants.parts import PREEMPT, key, log_lines, send, tenants, until_tokens

KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "usage.jsonl"


def counts(line):
    return [*(line[kind] for kind in KINDS), line["estimated"]]


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_every_route_is_counted_exactly_whether_or_not_it_asked(rig, log, way):
    cluster = await start_cluster(rig, "nixl", "--usage-log", log, way=way)
    expected = []
    for path, stream in itertools.product(ROUTES, (False, True)):
        body = question(path, words(40, f"{path}{stream}"), 7, stream)
        body.pop("stream_options", None)
        for cached in (0, 32):
            answer = await cluster.pd.post(body, path)
            expected.append([40 if path == COMPLETIONS else 43, cached, 7, []])
            if stream and path in (COMPLETIONS, CHAT):
                assert all(event["choices"] for event in answer.events[:-1])
                assert answer.events[-1] == "[DONE]"
    lines = await log_lines(log, len(expected))
    assert [counts(line)[1:] for line in lines] == [one[1:] for one in expected]
    assert {line["prompt_tokens"] for line in lines[:4]} == {40}
    assert len({line["prompt_tokens"] for line in lines[4:]}) == 1
    assert {(line["tenant"], line["model"], line["status"]) for line in lines} == {
        ("default", "simulated", 200)
    }
    assert lines[-1]["request_id"] == answer.headers["x-request-id"]
    [usage] = (await cluster.pd.status())["tenants"][0]["usage"]
    assert [usage[kind] for kind in KINDS] == [sum(line[kind] for line in lines) for kind in KINDS]
    series = (
        'lockstep_tenant_tokens_total{kind="completion",model="simulated",tenant="default"} 112'
    )
    assert series.encode() in (await cluster.pd.get("/metrics")).body


@pytest.mark.parametrize("options", [{"include_usage": True}, {"continuous_usage_stats": True}, {}])
async def test_a_client_gets_just_the_usage_that_it_asked_for(rig, log, options):
    cluster = await start_cluster(rig, "nixl", "--usage-log", log)
    answer = await send(cluster.pd, "", stream=True, stream_options=options)
    assert sum(bool(event.get("usage")) for event in answer.events[:-1]) == (
        "include_usage" in options
    )


async def test_a_resumed_stream_and_a_retried_request_count_once(rig, log):
    cluster = await start_cluster(rig, "nixl", "--usage-log", log)
    for fault, stream in (
        (Fault("cut", after_tokens=3), True),
        (Fault("cut", after_tokens=3), False),
    ):
        cluster.decoders[0].routes.faults.add(fault)
        await send(cluster.pd, "", words(10), 9, stream, stream_options=None)
    assert [counts(line) for line in await log_lines(log, 2)] == [[10, 0, 9, []]] * 2


@pytest.mark.parametrize("connector", ["nixl", "ascend-simple"])
async def test_several_choices_count_their_prompt_once(rig, log, connector):
    cluster = await start_cluster(rig, connector, "--usage-log", log)
    await send(cluster.pd, "", words(10), 5, True, n=3, stream_options=None)
    assert counts((await log_lines(log, 1))[0]) == [10, 0, 15, []]


@pytest.mark.parametrize(("path", "slack"), [(COMPLETIONS, 0), (MESSAGES, 3)])
async def test_a_stream_that_its_client_leaves_is_counted_as_far_as_it_got(rig, log, path, slack):
    cluster = await start_cluster(rig, "nixl", "--usage-log", log, way="link")
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=20))
    async with rig.http.post(
        cluster.pd.url + path, json=question(path, words(10), 99, True)
    ) as reply:
        for _ in range(20):
            while b'text":"' not in (line := await reply.content.readline()) or b'text":""' in line:
                pass
    [line] = await log_lines(log, 1)
    assert (line["status"], line["estimated"]) == (499, ["completion_tokens"])
    assert line["completion_tokens"] == pytest.approx(20, abs=slack)
    assert line["prompt_tokens"] >= 10


async def test_what_an_engine_does_not_count_is_marked_and_failures_are_free(rig, fleet, log):
    engine = await rig.mock(decoded)
    pd = await fleet(plain(engine) | tenants(a={"requests-per-minute": 2}), "--usage-log", log)
    await send(pd, "a", words(100), model="made-up")
    engine.answer = lambda request: request.reply({}, 400)
    for _ in range(2):
        await send(pd, "a")
    guessed, *failed = await log_lines(log, 3)
    assert (guessed["estimated"], guessed["model"]) == (list(KINDS), "made-up")
    assert guessed["prompt_tokens"] > 50
    assert [(line["status"], *counts(line)) for line in failed] == [
        (n, 0, 0, 0, []) for n in (400, 429)
    ]
    assert b"made-up" not in (await pd.get("/metrics")).body


async def test_embeddings_and_scores_are_counted(rig, fleet, log):
    engine = await rig.sim("decode", pooling=True)
    pd = await fleet(plain(engine) | tenants(a={}), "--usage-log", log)
    bodies = {
        "/v1/embeddings": {"input": words(9)},
        "/v1/rerank": {"query": "a", "documents": ["b c"]},
    }
    said = [(await pd.post(body, path, key("a"))).json["usage"] for path, body in bodies.items()]
    lines = await log_lines(log, 2)
    assert [line["prompt_tokens"] for line in lines] == [usage["total_tokens"] for usage in said]
    assert not any("prompt_tokens" in line["estimated"] for line in lines)


async def test_the_log_loses_no_line_to_a_rotation_or_an_outage(rig, fleet, log, tmp_path):
    pd = await fleet(plain(await rig.sim("decode")), "--usage-log", log)
    await send(pd, "")
    await log_lines(log, 1)
    log.rename(tmp_path / "rotated")
    log.symlink_to("/dev/full")
    assert {
        answer.status for answer in await asyncio.gather(*(send(pd, "") for _ in range(3)))
    } == {200}
    await pd.until_status(lambda status: status["usage_log"]["unwritten"] == 3)
    await pd.until_status(lambda status: "space" in status["usage_log"]["error"])
    log.unlink()
    await until(log.exists)
    await send(pd, "")
    await pd.stop()
    assert len(log.read_text().splitlines()) == 4


def test_a_write_that_fills_the_disk_leaves_no_torn_line(log):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, resource.RLIM_INFINITY))

    script = f"""
import pathlib, resource, time
from pd_proxy.storage.line_file import LineFile
with LineFile(pathlib.Path({str(log)!r}), "--usage-log", pathlib.Path("/dev/null/spare")) as log:
    for number in range(5):
        log.add({{"version": 1, "n": number}})
    while not log.faults.counts["write"]:
        time.sleep(0.01)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run(
        [sys.executable, "-c", script],
        preexec_fn=limit_files,
        env=env,
        check=True,
        capture_output=True,
    )
    assert [json.loads(line)["n"] for line in log.read_text().splitlines()] == list(range(5))


async def test_a_split_request_that_is_cut_counts_its_prompt_once(rig, log):
    cluster = await start_cluster(rig, "ascend-simple", "--usage-log", log)
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=3, times=-1))
    stream = send(cluster.pd, "", words(100), 50, True, n=8)
    await until_tokens(cluster.decoders, 24)
    stream.cancel()
    [line] = await log_lines(log, 1)
    assert line["prompt_tokens"] == 100


async def test_a_split_list_that_is_cut_counts_the_prompts_of_its_unfinished_parts(rig, log):
    cluster = await start_cluster(rig, "ascend-simple", "--usage-log", log)
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=2, times=3))
    prompts = [words(count, seed) for count, seed in zip((5, 6, 7, 3), "stuv", strict=True)]
    request = cluster.pd.posting({"model": "simulated", "prompt": prompts, "max_tokens": 4})
    await until_tokens(cluster.decoders, 10)
    request.cancel()
    [line] = await log_lines(log, 1)
    assert (line["status"], line["prompt_tokens"]) == (499, 21)


@pytest.mark.parametrize(("path", "field"), [(COMPLETIONS, "prompt"), ("/v1/embeddings", "input")])
async def test_a_client_that_leaves_during_its_prefill_is_counted(rig, fleet, log, path, field):
    prefiller, decoder = await rig.mock(), await rig.mock()
    pd = await fleet(split(prefiller, decoder), "--usage-log", log)
    request = pd.posting({field: words(500)}, path)
    await prefiller.next_request()
    request.cancel()
    [line] = await log_lines(log, 1)
    assert (line["status"], line["estimated"][0]) == (499, "prompt_tokens")
    assert 250 < line["prompt_tokens"] < 2000


@pytest.mark.parametrize("n", [1, 4])
async def test_a_request_that_is_restarted_pays_once_and_leaves_no_kv(rig, fleet, log, n):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    pd = await fleet(split(prefiller, decoder) | PREEMPT, "--usage-log", log)
    decoder.routes.faults.add(Fault("hang", after_tokens=5))
    batch = send(pd, "batch", words(10), 9, n=n)
    await until_tokens([decoder], 5)
    assert [(await one).status for one in (send(pd, "chat"), batch)] == [200, 200]
    line = (await log_lines(log, 2))[1]
    assert (line["tenant"], *counts(line)) == ("batch", 10, 0, 9 * n, [])
    await pd.until_status(lambda status: status["recovery"]["kv_released"] == 1)


async def test_a_client_that_leaves_after_a_restart_pays_nothing_and_that_is_marked(
    rig, fleet, log
):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT, "--usage-log", log)
    engine.routes.faults.add(Fault("hang", after_tokens=5, times=2))
    batch = send(pd, "batch", words(10), 9)
    await until_tokens([engine], 5)
    chat = send(pd, "chat", limit=9)
    await until_tokens([engine], 10)
    batch.cancel()
    [line] = await log_lines(log, 1)
    assert (line["status"], *counts(line)) == (499, 0, 0, 0, list(KINDS))
    chat.cancel()


async def test_the_finished_parts_of_a_split_request_are_counted_by_the_engine(rig, log):
    cluster = await start_cluster(rig, "ascend-simple", "--usage-log", log, "--max-per-rank", 1)
    cluster.decoders[0].routes.faults.add(Fault("delay"))
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=1))
    request = send(cluster.pd, "", words(10), 500, n=2)
    await until_tokens(cluster.decoders, 501)
    request.cancel()
    [line] = await log_lines(log, 1)
    assert line["prompt_tokens"] == 10
    assert line["completion_tokens"] >= 500


async def test_a_request_that_moves_to_another_deployment_pays_its_prompt_once(rig, fleet, log):
    prefiller, first, second = [await rig.sim(role) for role in ("prefill", "decode", "decode")]
    first.routes.faults.add(Fault("refuse", status=503, times=20))
    second.routes.faults.add(Fault("hang", after_tokens=1))
    both = {"a": split(prefiller, first), "b": split(await rig.sim("prefill"), second)}
    pd = await fleet({"deployments": both}, "--usage-log", log)
    request = send(pd, "", words(50))
    await until_tokens([second], 1)
    request.cancel()
    [line] = await log_lines(log, 1)
    assert (line["deployment"], line["status"], line["prompt_tokens"]) == ("b", 499, 50)
