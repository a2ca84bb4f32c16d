"""Streams that vLLM's own reasoning and tool parsers write, cut and resumed."""

import asyncio
import json
import os
import signal

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.agents import CITY
from tests.support.chats import Seen
from tests.support.replies import without_comments
from tests.support.rig import CHAT, Client
from tests.support.waiting import until
from tests.vllm.engines import PARSER_FLAGS, START_SECONDS, STRIDE, nixl, start_engine
from tests.vllm.gate import Gate, stopped_after

pytestmark = pytest.mark.asyncio(loop_scope="session")

TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


def chat(text, **fields):
    body = {"model": "smol", "messages": [{"role": "user", "content": text}], "temperature": 0}
    return body | {"stream": True, "stream_options": {"include_usage": True}, **fields}


ABOUT = chat("Tell me about Lima.", max_tokens=80)
WEATHER = chat("What is the weather in Lima?", max_tokens=80, tools=[TOOL])
STOPS = ABOUT | {"stop": [" many mus"]}
JSON = ABOUT | {"response_format": {"type": "json_object"}, "max_tokens": 40}


def whole(seen, body=None):
    left_out = {"prompt_tokens_details"}
    if body is STOPS:
        # A stop string delays the text, and `qwen3` then counts tokens past the closing mark.
        left_out.add("completion_tokens_details")
    counts = {name: count for name, count in seen.usage.items() if name not in left_out}
    return seen.reasoning, seen.content, seen.calls, seen.ends, counts


@pytest.mark.parametrize(
    ("body", "flags"),
    [(ABOUT, []), (WEATHER, []), (WEATHER, ["--hold-tool-calls"]), (STOPS, []), (JSON, [])],
    ids=["reasoning", "derendered call", "held call", "stop string", "structured output"],
)
async def test_a_cut_anywhere_gives_the_same_reply(engines, body, flags):
    async with LocalCluster() as cluster, Gate(cluster.http, engines.decoder) as gate:
        gate.may_cut.set()
        members = ("--prefill", engines.prefiller.address, "--decode", gate.address)
        pd = cluster.pd_proxy(*members, "--eject-time", 0, "--max-per-rank", 6, *flags)
        await cluster.wait_until(pd)
        front_door = Client(cluster.http, pd.port)
        right = Seen(await Client(cluster.http, engines.decoder.port).post(body, CHAT))
        assert right.reasoning
        assert right.calls or right.content

        expected = whole(right, body)
        cuts, outcomes = range(2, right.usage["completion_tokens"] + 2, STRIDE), {}

        async def cut_at(cuts):
            for cut in cuts:
                seen = Seen(await front_door.post(body, CHAT, stopped_after(cut)))
                # With stop strings, some parsers garble even the uncut reply near the closing mark.
                is_garbled = "</think>" in right.content and 18 < cut < 29
                is_excused = seen.error and (is_garbled or (body is JSON and seen.content))
                outcomes[cut] = expected if is_excused else seen.error or whole(seen, body)

        await asyncio.gather(*(cut_at(cuts[start::6]) for start in range(6)))
        assert {cut: got for cut, got in outcomes.items() if got != expected} == {}
        assert gate.stopped == len(cuts)


async def test_a_suspended_stream_equals_an_undisturbed_one(engines):
    tenants = {"chat": {"keys": "a", "priority": "high"}, "batch": {"keys": "b", "priority": "low"}}
    async with LocalCluster() as cluster, Gate(cluster.http, engines.decoder) as gate:
        (config := cluster.directory / "lockstep.yaml").write_text(json.dumps({"tenants": tenants}))
        members = ("--prefill", engines.prefiller.address, "--decode", gate.address)
        pd = cluster.pd_proxy(*members, "--config", config, "--preempt", "--max-per-rank", 1)
        await cluster.wait_until(pd)
        front_door = Client(cluster.http, pd.port)
        direct = Client(cluster.http, engines.decoder.port)
        # The gate holds each stream at an event in its reasoning or its content, and never cuts it.
        stops = [(ABOUT, 4), (ABOUT, 12), (ABOUT, 32), (WEATHER, 8)]
        for count, (body, at) in enumerate(stops, 1):
            batch = front_door.posting(body, CHAT, stopped_after(at) | {"x-api-key": "b"})
            await until(lambda count=count: gate.stopped == count, seconds=120)
            urgent = await front_door.post(ABOUT, CHAT, headers={"x-api-key": "a"})
            assert whole(Seen(urgent)) == whole(Seen(await direct.post(ABOUT, CHAT)))
            resumed = Seen(without_comments(await batch))
            assert whole(resumed) == whole(Seen(await direct.post(body, CHAT)))
        recovery = (await cluster.get(pd, "/status"))["recovery"]
        assert (recovery["suspensions"], recovery["resumes"]) == (len(stops), 0)


async def test_a_decoder_is_killed_in_reasoning_before_a_call_and_inside_one(engines, model):
    async with LocalCluster() as cluster:
        doomed = start_engine(cluster, "doomed", nixl("kv_consumer"), PARSER_FLAGS, model=model)
        await cluster.wait_until(doomed, seconds=START_SECONDS)
        direct = Client(cluster.http, engines.decoder.port)
        events = (await direct.post(WEATHER | {"return_token_ids": True}, CHAT)).events[:-2]
        named_at = next(
            at for at, e in enumerate(events) if "tool_calls" in e["choices"][0]["delta"]
        )
        cuts = [(ABOUT, 8), (WEATHER, 8), (WEATHER, named_at - 3), (WEATHER, named_at + 5)]

        async with Gate(cluster.http, doomed) as gate:
            pd = cluster.pd_proxy("--prefill", engines.prefiller.address)
            cluster.dp_proxy(pd, "--rank", gate.address)
            await cluster.wait_until(pd)
            front_door = Client(cluster.http, pd.port)
            postings = [front_door.posting(body, CHAT, stopped_after(at)) for body, at in cuts]
            await until(lambda: gate.stopped == len(cuts), seconds=120)
            spare = {"type": "decode", "instances": engines.decoder.address}
            await front_door.post(spare, "/instances/add")
            cluster.services.remove(doomed)
            os.killpg(doomed.process.pid, signal.SIGKILL)
            await asyncio.to_thread(doomed.process.wait)
            gate.may_cut.set()

            for (body, _), answer in zip(cuts, await asyncio.gather(*postings), strict=True):
                assert whole(Seen(answer)) == whole(Seen(await direct.post(body, CHAT)))
            assert (await front_door.status())["recovery"]["resumes"] == len(cuts)
