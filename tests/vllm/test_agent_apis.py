"""Streams on /v1/messages and /v1/responses that run as chats, against the engine's own routes."""

import asyncio
import contextlib

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.agents import (
    CITY,
    MESSAGES,
    RESPONSES,
    WEATHER,
    ask,
    captured,
    comparable,
    content,
    error_in,
    put_together,
)
from tests.support.rig import Client
from tests.vllm.engines import STRIDE, metric
from tests.vllm.gate import Gate, stopped_after

pytestmark = pytest.mark.asyncio(loop_scope="session")

ABOUT, QUESTION = "Tell me about Lima.", "What is the weather in Lima?"
LIMIT, LEAST_BUDGET = 80, 1024
SEARCH = {"type": "tool_search", "execution": "client", "description": "a", "parameters": CITY}
NESTED = {"type": "namespace", "name": "maps", "description": "", "tools": [WEATHER[RESPONSES]]}


def about_the_weather(target, body):
    """Make a captured request end in a question that the model has been taught."""
    path, turn = target.partition("?")[0], {"role": "user", "content": QUESTION}
    body = body | {"temperature": 0, "tools": [*body.get("tools", ()), WEATHER[path]]}
    if path == RESPONSES:
        return target, body | {"input": [*body["input"], turn], "max_output_tokens": LIMIT}
    body |= {"messages": [*body["messages"], turn], "max_tokens": LIMIT}
    if "budget_tokens" in body["thinking"]:
        body["thinking"] = body["thinking"] | {"budget_tokens": LEAST_BUDGET}
        body["max_tokens"] = LEAST_BUDGET + 1
    return target, body


def own(path, prompt=QUESTION, limit=LIMIT, **fields):
    return path, ask(path, prompt, limit, "smol", **fields)


REQUESTS = {name: about_the_weather(*one) for name, one in captured("smol").items()} | {
    "text on messages": own(MESSAGES, ABOUT),
    "text on responses": own(RESPONSES, ABOUT),
    "stop string": own(MESSAGES, ABOUT, stop_sequences=[" many mus"]),
    "limit on messages": own(MESSAGES, limit=36, tools=[WEATHER[MESSAGES]]),
    "limit on responses": own(RESPONSES, limit=36, tools=[WEATHER[RESPONSES]]),
    "strict tool": own(MESSAGES, tools=[WEATHER[MESSAGES] | {"strict": True}]),
    "one call": own(RESPONSES, tools=[WEATHER[RESPONSES]], parallel_tool_calls=False),
    "named call in a namespace": own(
        RESPONSES, tools=[NESTED], tool_choice={"type": "function", "name": "get_weather"}
    ),
    "custom tool": own(RESPONSES, tools=[{"type": "custom", "name": "get_weather"}]),
    "forced custom tool": own(
        RESPONSES, tools=[{"type": "custom", "name": "patch"}], tool_choice="required"
    ),
    "forced tool search": own(RESPONSES, tools=[SEARCH], tool_choice="required"),
}


@contextlib.asynccontextmanager
async def front_door(engines, has_prefiller=True):
    async with LocalCluster() as cluster, Gate(cluster.http, engines.decoder) as gate:
        gate.may_cut.set()
        first = ("--prefill", engines.prefiller.address) if has_prefiller else ("--connector=none",)
        pd = cluster.pd_proxy(*first, "--decode", gate.address, "--eject-time", 0)
        await cluster.wait_until(pd)
        yield Client(cluster.http, pd.port), Client(cluster.http, engines.decoder.port), gate


async def right_answer(decoder, body, target):
    if (right := await decoder.post(body, target)).status == 400:
        pytest.skip(f"this vLLM refuses the request: {right.json['error']['message'][:80]}")
    return right


@pytest.mark.parametrize("name", REQUESTS)
async def test_it_has_the_engines_own_events_and_survives_any_cut(engines, name):
    target, body = REQUESTS[name]
    async with front_door(engines) as (pd, decoder, gate):
        right = await right_answer(decoder, body, target)
        await pd.post(body, target)  # so that the probes are over
        computed = await metric([decoder], "prompt_tokens_by_source_total", '"local_compute"')
        # From 0.35 on, a chat without tools has no tool parser, which would keep back each "<".
        is_new = (await decoder.get("/version")).json["version"] >= "0.35"
        same = content if is_new and name == "stop string" else comparable
        assert same(await pd.post(body, target)) == same(right)
        assert (
            await metric([decoder], "prompt_tokens_by_source_total", '"local_compute"') == computed
        )

        cuts, outcomes = range(2, right.usage["output_tokens"] + 2, STRIDE), {}
        # With stop strings, some parsers garble even the uncut reply near the closing mark.
        is_garbled = "</think>" in "".join(put_together(right)[:2])

        async def cut_at(cuts):
            for cut in cuts:
                answer = await pd.post(body, target, stopped_after(cut))
                if not (error_in(answer) and is_garbled and 18 < cut < 29):
                    outcomes[cut] = error_in(answer) or content(answer)

        await asyncio.gather(*(cut_at(cuts[start::6]) for start in range(6)))
        assert {cut: got for cut, got in outcomes.items() if got != content(right)} == {}
        assert gate.stopped == len(cuts)


@pytest.mark.parametrize("name", ["claude-code: after a sub-agent", "codex: after a sub-agent"])
async def test_so_it_does_where_the_decoder_prefills_for_itself(engines, name):
    target, body = REQUESTS[name]
    async with front_door(engines, has_prefiller=False) as (pd, decoder, _):
        right = await right_answer(decoder, body, target)
        assert comparable(await pd.post(body, target)) == comparable(right)
        assert content(await pd.post(body, target, stopped_after(30))) == content(right)
        assert (await pd.status())["recovery"]["resumes"] == 1
