"""Completions go on after a crash. Chats go on only after a cut of our own."""

import asyncio
import os
import random

import pytest

from engine_sim.faults import Fault
from engine_sim.oracle import right_reply
from engine_sim.scheduler import Collective
from engine_sim.sglang import routes
from engine_sim.sglang.control import Control
from pd_proxy.request import aborting
from tests.support.chats import Seen, said
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, without_comments
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.system.fleet.parts import plain, split
from tests.system.sglang.parts import on_every_way, split_and_plain, start
from tests.system.simulator.agents import THINKS, TOOLS, find_chat
from tests.system.tenants.parts import PREEMPT, key, send, suspensions, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")

USAGE = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": None}
RESUMING = "--eject-time", 0, "--retry-budget", 1


def some(cuts, count):
    """With EVERY_CUT=1 in the environment, every cut is tried."""
    if os.environ.get("EVERY_CUT"):
        return cuts
    return sorted(random.Random(len(cuts)).sample(cuts, min(count, len(cuts))))


@on_every_way
@split_and_plain
@pytest.mark.parametrize("has_stop", [False, True])
async def test_a_completion_is_resumed_after_a_crash(rig, connector, way, has_stop):
    cluster = await start(rig, *RESUMING, connector=connector, way=way)
    [decoder], body = cluster.decoders, question(COMPLETIONS, "a", 24) | USAGE
    if has_stop:
        body["stop"] = [right_reply(COMPLETIONS, body, decoder.config).content[-30:-12]]
    right = right_reply(COMPLETIONS, body, decoder.config)
    cuts = some(range(1, 12), 4)
    for cut in cuts:
        decoder.routes.faults.add(Fault("cut", after_events=cut))
        seen = Seen(await cluster.pd.post(body))
        assert seen.error is None
        seen.check(right)
    assert await cluster.recovery() == {"resumes": len(cuts)}


@on_every_way
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_other_streams_end_in_an_error_after_a_crash(rig, path, way):
    cluster = await start(rig, way=way)
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=4))
    answer = await cluster.pd.post(question(path, "a", 24, True), path)
    assert b"error" in answer.body.rstrip().rpartition(b"\n")[2]
    assert (path != CHAT) or b"token ids only at the end" in answer.body
    assert cluster.decoded("requests") == 1


async def preempted(pd, decoder, body, *cuts):
    """Have another request take the chat's slot, each time that so many more tokens are made."""
    stream = pd.posting(body, CHAT, key("batch"))
    for cut in cuts:
        await until_tokens([decoder], stat([decoder], "tokens")[0] + cut)
        assert (await send(pd, "chat", "other", 1)).status == 200
    return await stream


async def preempting(rig, fleet, connector, **config):
    config |= {"family": "sglang"} if connector == "none" else {"connector": connector}
    decoder = await rig.sim("decode", Collective(1, 0.1), **config)
    if connector == "none":
        return await fleet(plain(decoder) | PREEMPT), decoder
    prefiller = await rig.sim("prefill", **config)
    return await fleet(split(prefiller, decoder, connector=connector) | PREEMPT), decoder


@split_and_plain
@pytest.mark.parametrize(
    ("parser", "fields"), [("", {}), ("streaming", THINKS), ("streaming", THINKS | TOOLS)]
)
async def test_a_chat_gives_way_at_any_token(rig, fleet, connector, parser, fields):
    pd, decoder = await preempting(rig, fleet, connector, parser=parser)
    body, right = find_chat(
        decoder.config,
        lambda right: len(right.token_ids) > 20 and bool(right.calls) == ("tools" in fields),
        max_tokens=90,
        temperature=0,
        **fields | USAGE,
    )
    whole = said(await pd.post(body, CHAT, key("batch")))
    assert whole[:4] == (None, right.reasoning, right.content, right.calls)
    for cut in some(range(1, len(right.token_ids)), 8):
        assert said(await preempted(pd, decoder, body, cut)) == whole, cut
    assert await suspensions(pd) >= 3


@split_and_plain
async def test_a_chat_gives_way_twice(rig, fleet, connector):
    pd, decoder = await preempting(rig, fleet, connector, parser="streaming")
    body, _ = chat_that_reasons(decoder)
    whole = said(await pd.post(body, CHAT, key("batch")))
    assert said(await preempted(pd, decoder, body, 5, 12)) == whole
    assert await suspensions(pd) == 2


@pytest.mark.parametrize(
    "fields", [{"presence_penalty": 1}, {"response_format": {"type": "json_object"}}]
)
async def test_a_chat_that_could_not_go_on_is_not_aborted(rig, fleet, fields):
    pd, decoder = await preempting(rig, fleet, "sglang")
    body = question(CHAT, "a", 12) | USAGE | fields
    assert said(await preempted(pd, decoder, body, 3))[0] is None
    assert stat([decoder], "abort_calls") == [0]


def chat_that_reasons(decoder, **fields):
    def is_long(right):
        return 8 < right.reasoning_tokens < 15 and len(right.token_ids) > 32

    return find_chat(
        decoder.config, is_long, temperature=0, max_tokens=90, **THINKS | USAGE | fields
    )


async def test_reasoning_is_never_shown_as_content(rig, fleet, monkeypatch):
    def read_call(path, body, *more, real=routes.read_call):
        if "input_ids" in body:
            body |= {
                "separate_reasoning": False,
                "chat_template_kwargs": {"enable_thinking": False},
            }
        return real(path, body, *more)

    monkeypatch.setattr(routes, "read_call", read_call)
    pd, decoder = await preempting(rig, fleet, "sglang", parser="streaming")
    error, _, content, *_ = said(await preempted(pd, decoder, chat_that_reasons(decoder)[0], 4))
    assert ("reads the rest as content" in error, content) == (True, "")


async def test_an_abort_that_comes_late_does_not_resume_inside_a_grammar(rig, fleet, monkeypatch):
    async def late(self, request, real=Control._abort):
        await asyncio.sleep(1.6)
        return await real(self, request)

    monkeypatch.setattr(Control, "_abort", late)
    monkeypatch.setattr(aborting, "_TIME_TO_ABORT", 1.4)
    pd, decoder = await preempting(rig, fleet, "sglang", parser="streaming")
    body = chat_that_reasons(decoder)[0] | {"response_format": {"type": "json_object"}}
    assert "a grammar constrains" in said(await preempted(pd, decoder, body, 4))[0]


async def test_a_chat_with_strict_tools_is_left_running_after_its_reasoning(rig, fleet):
    pd, decoder = await preempting(rig, fleet, "sglang", parser="streaming")
    [tool] = TOOLS["tools"]
    tools = [tool | {"function": tool["function"] | {"strict": True}}]
    body, right = find_chat(
        decoder.config,
        lambda right: right.reasoning and len(right.content) > 40,
        temperature=0,
        max_tokens=90,
        tools=tools,
        **THINKS | USAGE,
    )
    assert said(await preempted(pd, decoder, body, right.reasoning_tokens + 5))[0] is None
    assert stat([decoder], "abort_calls") == [0]


@on_every_way
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_drain_moves_a_stream(rig, path, way):
    cluster = await start(rig, way=way, decoders=2, node_count=2, dp_size=2)
    for decoder in cluster.decoders:
        decoder.routes.faults.add(Fault("delay", after_tokens=3, seconds=3))
    stream = cluster.pd.posting(question(path, "a", 200, True), path)
    await until_tokens(cluster.decoders, 3)
    here = next(at for at, made in enumerate(stat(cluster.decoders, "tokens")) if made)
    port = (cluster.nodes or cluster.decoders)[here].port
    await cluster.pd.post({"instances": f"127.0.0.1:{port}", "move": True}, "/instances/drain")
    assert without_comments(await stream).texts == [right_answer(path, "a", 200)]
    assert await cluster.recovery() == {"suspensions": 1}
    assert stat(cluster.decoders, "tokens")[1 - here] > 100
