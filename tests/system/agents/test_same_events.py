"""A stream that runs as a chat has the events of its own route, and goes on after a cut."""

import os
import random

import anthropic
import openai
import pytest

from engine_sim.faults import Fault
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
)
from tests.support.cluster import KV_CONNECTORS
from tests.system.agents.parts import both_routes, own_answer, start
from tests.system.clients.sdks import options

EVERY_CUT = bool(os.environ.get("EVERY_CUT"))
CAPTURED = captured()
SPACE = {"type": "namespace", "name": "maps", "description": "", "tools": [WEATHER[RESPONSES]]}
SCHEMA = {"type": "json_schema", "name": "a", "schema": CITY}


def of_messages(**fields):
    return MESSAGES, ask(MESSAGES, **fields)


def of_responses(**fields):
    return RESPONSES, ask(RESPONSES, **fields)


def on_both(name, **fields):
    return {
        f"{name} {path}": (
            path,
            ask(
                path, tools=[WEATHER[path] | fields.get("tool", {})], limit=fields.get("limit", 200)
            ),
        )
        for path in (MESSAGES, RESPONSES)
    }


KINDS = {
    **on_both("calls"),
    **on_both("strict calls", tool={"strict": True}),
    **on_both("limit in reasoning", limit=5),
    "text": of_messages(thinks=False, limit=9),
    "text at its limit": of_responses(thinks=False, limit=9),
    "no limit": of_responses(limit=None),
    "thinking budget": of_messages(thinking={"type": "enabled", "budget_tokens": 150}),
    "stop string": of_messages(thinks=False, limit=90, stop_sequences=[" while all", "quietly"]),
    "one call": of_responses(tools=[WEATHER[RESPONSES]], parallel_tool_calls=False),
    "forced call": of_messages(tools=[WEATHER[MESSAGES]], tool_choice={"type": "any"}),
    "named call": of_responses(
        tools=[SPACE], tool_choice={"type": "function", "name": "get_weather"}
    ),
    "namespace": of_responses(tools=[SPACE, {"type": "web_search"}]),
    "custom tool": of_responses(tools=[{"type": "custom", "name": "patch"}]),
}


async def check_cuts(rig, cluster, path, body, sample=5):
    """Uncut, it has the engine's own events. After any cut, it has their content."""
    right, [decoder] = await own_answer(rig, cluster, body, path), cluster.decoders
    assert comparable(await cluster.pd.post(body, path)) == comparable(right)
    cuts = range(2, right.usage["output_tokens"] + 1)
    draw, before = random.Random(len(cuts)), (await cluster.recovery()).get("resumes", 0)
    for cut in (cuts := cuts if EVERY_CUT else draw.sample(cuts, min(sample, len(cuts)))):
        if path == RESPONSES and not cluster.prefillers:
            decoder.routes.faults.add(Fault("delay"))  # for the request that computes the prompt
        decoder.routes.faults.add(Fault("cut", after_events=cut))
        answer = await cluster.pd.post(body, path)
        decoder.routes.faults.clear()
        assert error_in(answer) is None
        assert content(answer) == content(right), f"after a cut at event {cut}"
    assert (await cluster.recovery())["resumes"] > before


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("version", "parser", "way"), [("0.32", "streaming", "link"), ("0.36", "trimming", "plain")]
)
async def test_each_kind_of_reply(rig, kind, version, parser, way):
    cluster = await start(rig, way=way, version=version, parser=parser)
    await check_cuts(rig, cluster, *KINDS[kind])


@pytest.mark.parametrize(
    "name", [name for name in CAPTURED if "tool search" not in name or "claude" in name]
)
async def test_what_the_agents_really_send_is_resumed(rig, name):
    cluster = await start(rig, way="link", version="0.36")
    await check_cuts(rig, cluster, *CAPTURED[name], sample=3)


@both_routes
@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_a_decoder_that_prefills_for_itself_computes_the_prompt_once(rig, path, way):
    cluster = await start(rig, connector="none", prefillers=0, way=way)
    body = ask(path, " ".join(map(str, range(3000))), tools=[WEATHER[path]])
    await cluster.pd.post(body, path)
    assert 3000 < cluster.decoded("prompt_tokens_tokenized") < 3100
    assert 3000 < cluster.decoded("prompt_tokens_computed") < 3200
    await check_cuts(rig, cluster, path, body)


@pytest.mark.parametrize("connector", KV_CONNECTORS)
async def test_messages_are_resumed_over_every_connector(rig, connector):
    cluster = await start(rig, connector=connector)
    await check_cuts(rig, cluster, *of_messages(), sample=2)


@pytest.mark.parametrize(
    "connector", ["ascend-mooncake", "lmcache", "offloading", "shared-storage"]
)
async def test_responses_are_resumed_where_the_decode_follows_the_prefill(rig, connector):
    cluster = await start(rig, connector=connector)
    await check_cuts(rig, cluster, *of_responses(), sample=2)


@both_routes
async def test_text_between_two_calls_stands_where_the_engine_puts_it(rig, path):
    cluster, calls = await start(rig, parser="interleaving"), 0
    for number in range(8):
        body = ask(path, f"q{number}", tools=[WEATHER[path]])
        answer = await cluster.pd.post(body, path)
        assert comparable(answer) == comparable(await own_answer(rig, cluster, body, path))
        calls = max(
            calls,
            len(
                {
                    e["content_block" if path == MESSAGES else "item"]["id"]
                    for e in answer.events
                    if "get_weather" in str(e.get("content_block") or e.get("item"))
                }
            ),
        )
    assert calls == 2


@both_routes
async def test_a_constrained_call_is_held_and_needs_no_derendering(rig, path):
    cluster = await start(rig)
    body = ask(path, tools=[WEATHER[path] | {"strict": True}])
    await check_cuts(rig, cluster, path, body, sample=20)
    assert cluster.prefilled("derender_calls") + cluster.decoded("derender_calls") == 0


@both_routes
@pytest.mark.parametrize("fault", ["abort", "recomputed"])
async def test_an_abort_or_an_eviction_is_not_taken_for_the_end(rig, path, fault):
    cluster, body = await start(rig), ask(path)
    cluster.decoders[0].routes.faults.add(Fault(fault, after_tokens=4))
    assert content(await cluster.pd.post(body, path)) == content(
        await own_answer(rig, cluster, body, path)
    )
    assert (await cluster.recovery())["resumes"] == 1


@both_routes
async def test_a_cut_in_structured_output_is_a_numbered_error(rig, path):
    cluster = await start(rig, way="link")
    fields = (
        {"output_config": {"format": SCHEMA}} if path == MESSAGES else {"text": {"format": SCHEMA}}
    )
    body = ask(path, **fields)
    right = await own_answer(rig, cluster, body, path)
    assert comparable(await cluster.pd.post(body, path)) == comparable(right)
    cluster.decoders[0].routes.faults.add(
        Fault("cut", after_events=right.usage["output_tokens"] - 2)
    )
    answer = await cluster.pd.post(body, path)
    assert "a grammar constrains" in error_in(answer)
    if path == RESPONSES:
        first, *_, last = events = answer.events
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert (last["type"], last["response"]["id"]) == (
            "response.failed",
            first["response"]["id"],
        )


async def test_the_anthropic_sdk_reads_a_resumed_stream(rig):
    cluster = await start(rig)
    body = {
        name: value
        for name, value in KINDS[f"calls {MESSAGES}"][1].items()
        if name not in ("stream", "temperature")
    }
    right = (await own_answer(rig, cluster, body, MESSAGES)).json
    cluster.decoders[0].routes.faults.add(
        Fault("cut", after_events=right["usage"]["output_tokens"] - 4)
    )
    sdk = anthropic.AsyncAnthropic(**options(anthropic, f"http://127.0.0.1:{cluster.pd.port}", "k"))
    async with sdk, sdk.messages.stream(**body) as stream:
        message = await stream.get_final_message()
    assert [(one.name, one.input) for one in message.content if one.type == "tool_use"] == [
        (one["name"], one["input"]) for one in right["content"] if one["type"] == "tool_use"
    ]
    assert message.content[0].thinking == right["content"][0]["thinking"]
    assert (message.stop_reason, message.usage.output_tokens) == (
        "tool_use",
        right["usage"]["output_tokens"],
    )
    assert (await cluster.recovery())["resumes"] == 1


@pytest.mark.parametrize("kind", ["namespace", "custom tool"])
async def test_the_openai_sdk_reads_a_resumed_stream(rig, kind):
    cluster = await start(rig, version="0.36")
    body = {name: value for name, value in KINDS[kind][1].items() if name != "stream"}
    right = (await own_answer(rig, cluster, body, RESPONSES)).json
    cluster.decoders[0].routes.faults.add(
        Fault("cut", after_events=right["usage"]["output_tokens"] - 4)
    )
    sdk = openai.AsyncOpenAI(**options(openai, f"http://127.0.0.1:{cluster.pd.port}/v1", "k"))
    async with sdk, sdk.responses.stream(**body) as stream:
        response = await stream.get_final_response()
    names = ("type", "name", "namespace", "arguments", "input")
    assert [[getattr(one, name, None) for name in names] for one in response.output] == [
        [one.get(name) for name in names] for one in right["output"]
    ]
    assert (await cluster.recovery())["resumes"] == 1


@both_routes
async def test_a_request_that_takes_the_way_through_hypercorn_gets_the_same(rig, path):
    cluster, body = await start(rig, way="link"), ask(path, tools=[WEATHER[path]])
    cluster.decoders[0].routes.faults.add(Fault("cut", after_events=6))
    answer = await cluster.pd.post(body, path, chunked=True)
    assert content(answer) == content(await own_answer(rig, cluster, body, path))
