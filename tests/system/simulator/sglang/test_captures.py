"""The simulator's replies, held against those of a real SGLang."""

import json
import re

import pytest

from tests.support.replies import capture, parse_response
from tests.support.rig import CHAT
from tests.support.waiting import until
from tests.system.simulator.sglang.legs import booked, both, pair, plain, stat
from tests.system.simulator.test_event_shapes import shape

LIKE_THE_CAPTURES = {"model": "smol", "max_model_len": 2048}


def captured(name):
    path, body, response = capture(f"sglang/{name}")
    return path, json.loads(body or "null"), parse_response(response)


def outline(answer):
    """The status, the framing, and each new shape of event with its keys in order."""
    parts = answer.events if answer.streamed else [answer.json]
    framing = re.findall(rb'^event: .*|^data: \{"error": ', answer.body, re.MULTILINE)
    shapes = [part if part == "[DONE]" else shape(part) for part in parts]
    kind = answer.headers["content-type"]
    return answer.status, kind, list(dict.fromkeys(framing)), list(dict.fromkeys(shapes))


@pytest.mark.parametrize(
    "name",
    [
        *("completion", "completion_stream_ids", "chat", "chat_stream_continuous_usage"),
        *("chat_stream_sglext_ids", "chat_stream_ids_refused", "responses_stream"),
        *("error_too_long", "error_too_long_chat_stream", "unknown_model", "vllm_fields"),
        *("tokenize_chat", "detokenize", "models", "version"),
    ],
)
async def test_a_plain_engine_replies_as_captured(rig, name):
    path, body, real = captured(name)
    client = (await plain(rig, **LIKE_THE_CAPTURES)).client
    if name == "error_too_long_chat_stream":
        body["max_tokens"] = 2047  # our template is shorter
    answer = await (client.post(body, path) if body else client.get(path))
    assert outline(answer) == outline(real)


async def test_messages_are_as_captured_after_a_cache_hit(rig):
    path, body, real = captured("messages_stream")
    body["system"] = "a few words " * 10
    engine = await plain(rig)
    await engine.client.post(body, path)
    assert outline(await engine.client.post(body, path)) == outline(real)


async def test_tool_calls_are_as_captured(rig):
    path, body, real = captured("parsed_tool_call_stream")
    engine = await plain(rig, parser="streaming")
    answer = await engine.client.post(body | {"reasoning_effort": "low", "max_tokens": 500}, path)
    assert outline(answer) == outline(real)


async def test_an_abort_is_as_captured(rig):
    path, body, real = captured("abort_chat_stream")
    engine = await plain(rig)
    reply = engine.client.posting(body | {"max_tokens": 100_000}, path)
    await until(lambda: stat(engine, "tokens") > 2)
    await engine.client.post({"rid": body["rid"]}, "/abort_request")
    answer = await reply
    assert outline(answer) == outline(real)
    *_, finish, ids, totals, _ = answer.events
    assert finish["choices"][0]["finish_reason"] == "abort"
    assert len(ids["sglext"]["output_ids"][0]) == totals["usage"]["completion_tokens"]


async def test_generate_and_loads_have_only_captured_fields(rig):
    engine = await plain(rig)
    path, body, real = captured("generate_stream")
    answer = await engine.client.post(body, path)
    assert [len(event["output_ids"]) for event in answer.events[:-1]] == [1, 2, 3, 4]
    for ours, theirs in zip(answer.events[:-1], real.events[:-1], strict=True):
        assert list(ours) == list(theirs)
        assert set(shape(ours["meta_info"])) <= set(shape(theirs["meta_info"]))
    path, _, real = captured("loads")
    loads = (await engine.client.get(path)).json
    assert list(loads) == list(real.json)
    assert set(shape(loads["loads"][0])) <= set(shape(real.json["loads"][0]))


async def test_a_flush_is_as_captured(rig):
    path, _, real = captured("flush_cache")
    assert (await (await plain(rig)).client.post(b"", path)).body == real.body


async def test_both_legs_are_as_captured(rig):
    engines = await pair(rig)
    _, body, prefilled = captured("pd_chat_stream_prefill")
    *_, decoded = captured("pd_chat_stream_decode")
    answers = await both(engines, body | booked(engines[0], 1), CHAT)
    assert list(map(outline, answers)) == [outline(prefilled), outline(decoded)]


@pytest.mark.parametrize("name", ["pd_n2_decode", "pd_no_room_decode", "pd_no_room_prefill"])
async def test_refused_legs_are_as_captured(rig, name):
    path, body, real = captured(name)
    engine = await rig.sim(name.rpartition("_")[2], connector="sglang")
    answer = await engine.client.post(body, path)
    assert outline(answer) == outline(real)
    assert answer.body.partition(b"req.rid")[0] == real.body.partition(b"req.rid")[0]


async def test_closing_the_decode_leg_fails_a_later_prefill_as_captured(rig):
    path, body, real = captured("pd_decode_closed_prefill")
    prefiller, decoder = await pair(rig)
    body |= booked(prefiller, 1)
    leg = decoder.client.posting(body, path)
    await until(lambda: decoder.rooms.prefillers)
    leg.cancel()
    await until(lambda: not decoder.rooms.waiting)
    with prefiller.rooms.enter(1, None) as room:
        await until(lambda: room.is_deserted)
    assert outline(await prefiller.client.post(body, path)) == outline(real)


async def test_a_killed_prefiller_fails_the_decode_leg_as_captured(rig):
    path, body, real = captured("pd_prefiller_killed_decode")
    prefiller, decoder = await pair(rig)
    leg = decoder.client.posting(body | booked(prefiller, 1), path)
    await until(lambda: decoder.rooms.prefillers)
    await prefiller.stop()
    answer = await leg
    assert outline(answer) == outline(real)
    assert "Lost connection with prefill instance" in answer.events[0]["error"]["message"]
