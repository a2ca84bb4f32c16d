"""Streams with reasoning, tool calls and stop strings, cut at event after event."""

import itertools
import os
import random

import pytest

from engine_sim.config import Config
from engine_sim.faults import Fault
from engine_sim.oracle import right_reply
from tests.support.chats import Seen
from tests.support.cluster import start_cluster
from tests.support.rig import CHAT, COMPLETIONS
from tests.support.waiting import until
from tests.system.simulator.agents import SCHEMA, THINKS, TOOLS, chat, find_chat

# With EVERY_CUT=1 in the environment, every cut is tried, and not a sample of them.
EVERY_CUT = bool(os.environ.get("EVERY_CUT"))
USAGE = {"stream_options": {"include_usage": True}, "return_token_ids": None}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}


async def start(rig, *flags, way="plain", **config):
    flags = ("--eject-time", 0, "--retry-budget", 1, *flags)
    return await start_cluster(rig, "nixl", *flags, way=way, **{"version": "0.32"} | config)


async def cut_everywhere(cluster, body, path=CHAT, times=1, sample=12):
    """Return what was seen after each cut, once that has been checked."""
    body, [decoder] = body | USAGE, cluster.decoders
    right = right_reply(path, body, decoder.config)
    Seen(await cluster.pd.post(body, path)).check(right)
    cuts, all_seen = range(2, len(right.token_ids) + 3), []
    draw = random.Random(len(cuts))
    for cut in cuts if EVERY_CUT else sorted(draw.sample(cuts, min(sample, len(cuts)))):
        for after in (cut, *(draw.randint(1, 9) for _ in range(times - 1))):
            decoder.routes.faults.add(Fault("cut", after_events=after))
        all_seen.append(Seen(await cluster.pd.post(body, path)))
        decoder.routes.faults.clear()
        try:
            all_seen[-1].check(right)
        except AssertionError as error:
            raise AssertionError(f"after a cut at event {cut}") from error
    return all_seen


def errors(all_seen):
    return [seen.error for seen in all_seen if seen.error]


def two_calls(parser, **fields):
    config = Config("decode", parser=parser, version="0.32")
    return find_chat(config, lambda right: len(right.calls) == 2, **TOOLS, **fields)[0]


@pytest.mark.parametrize(
    ("parser", "way"), [("streaming", "link"), ("trimming", "plain"), ("trimming", "http")]
)
async def test_reasoning_survives_any_cuts(rig, parser, way):
    cluster = await start(rig, way=way, parser=parser)
    assert errors(await cut_everywhere(cluster, chat(**THINKS), times=2)) == []


@pytest.mark.parametrize("parser", ["streaming", "trimming", "buffering"])
async def test_held_calls_survive_any_cuts_on_any_engine(rig, parser):
    cluster = await start(rig, "--hold-tool-calls", way="link", parser=parser)
    assert errors(await cut_everywhere(cluster, two_calls(parser, **THINKS), times=2)) == []


@pytest.mark.parametrize(
    ("parser", "version", "way"),
    [("streaming", "0.32", "link"), ("trimming", "0.35", "plain"), ("buffering", "0.32", "http")],
)
async def test_calls_survive_any_cuts_where_engines_derender(rig, parser, version, way):
    cluster = await start(rig, way=way, parser=parser, version=version, scale_out=True)
    assert errors(await cut_everywhere(cluster, two_calls(parser, **THINKS), times=2)) == []


async def test_a_reply_may_reach_its_limit_before_a_calls_name(rig):
    cluster = await start(rig, parser="trimming", scale_out=True)
    config = cluster.decoders[0].config
    body, _ = find_chat(config, lambda right: right.content.strip() and right.calls, **TOOLS)
    limited = (body | {"max_tokens": limit} for limit in itertools.count(1))
    *_, last = itertools.takewhile(lambda one: not right_reply(CHAT, one, config).calls, limited)
    assert errors(await cut_everywhere(cluster, last)) == []


async def test_without_either_only_a_cut_inside_a_call_is_an_error(rig):
    cluster = await start(rig, parser="streaming")
    all_seen = await cut_everywhere(cluster, two_calls("streaming", **THINKS), sample=40)
    assert {bool(seen.calls) for seen in all_seen if seen.error} == {True}
    assert all("--hold-tool-calls" in error for error in errors(all_seen))


@pytest.mark.parametrize("parser", ["streaming", "trimming"])
@pytest.mark.parametrize("fields", [THINKS, THINKS | TOOLS], ids=["reasoning", "tools"])
async def test_several_tokens_in_an_event_give_the_reply_or_an_error(rig, parser, fields):
    cluster = await start(rig, parser=parser, scale_out=True, tokens_per_step=4)
    all_seen = await cut_everywhere(cluster, chat(**fields))
    assert len(errors(all_seen)) < len(all_seen) / 4


@pytest.mark.parametrize("fields", [THINKS, THINKS | TOOLS], ids=["reasoning", "tools"])
async def test_a_parser_that_cannot_pick_up_gives_an_error(rig, fields):
    cluster = await start(rig, parser="harmony")
    assert errors(await cut_everywhere(cluster, chat(**fields)))


@pytest.mark.parametrize(
    "fields", [JSON, TOOLS | {"tool_choice": "required"}], ids=["json", "required"]
)
async def test_a_grammar_is_resumed_only_before_it_applies(rig, fields):
    cluster = await start(rig, parser="trimming", scale_out=True)
    all_seen = await cut_everywhere(cluster, chat(**THINKS, **fields), sample=20)
    assert {bool(seen.content or seen.calls) for seen in all_seen if seen.error} == {True}
    assert all("grammar" in error for error in errors(all_seen))


@pytest.mark.parametrize("length", [1, 3, 14])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": "a", "max_tokens": 40}),
        (CHAT, chat(max_tokens=40)),
        (CHAT, chat(**THINKS)),
    ],
    ids=["completion", "chat", "after reasoning"],
)
async def test_a_stop_string_is_found_wherever_the_cut_is(rig, path, fields, length):
    cluster = await start(rig, way="link", parser="trimming")
    body = fields | {"stream": True}
    whole = right_reply(path, body, cluster.decoders[0].config)
    text, before = whole.content, whole.reasoning
    # One that first occurs as late in the content as can be.
    pieces = (text[at : at + length] for at in range(len(text) - length))
    stop = max(pieces, key=lambda piece: (before + text).index(piece))
    body["stop"] = [stop, "never"[:length]]
    all_seen = await cut_everywhere(cluster, body, path, times=2)
    assert errors(all_seen) == []
    assert all_seen[0].ends[0][0] == "stop"


async def test_a_cut_inside_a_call_waits_for_the_only_engine_that_can_derender(rig):
    config = {"parser": "streaming", "version": "0.32", "scale_out": True}
    cluster = await start_cluster(rig, "none", prefillers=0, **config)
    [engine], body = cluster.decoders, chat(**TOOLS) | USAGE
    right = right_reply(CHAT, body, engine.config)
    engine.routes.faults.add(Fault("hang", after_tokens=(shown := len(right.token_ids) - 6)))
    stream = cluster.pd.posting(body, CHAT)
    await until(lambda: cluster.decoded("tokens") >= shown)
    await engine.stop()
    await cluster.pd.until_serving(False)
    again = await rig.sim("decode", port=engine.port, connector="none", **config)
    (seen := Seen(await stream)).check(right)
    assert seen.error is None
    assert again.routes.snapshot()["derender_calls"] > 0
