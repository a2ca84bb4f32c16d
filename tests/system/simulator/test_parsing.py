import json

import aiohttp
import pytest

from engine_sim.config import Config
from engine_sim.faults import Fault
from engine_sim.language import detokenize
from engine_sim.oracle import right_reply
from engine_sim.parsers import PARSERS
from engine_sim.vocabulary import CALL, END_CALL, END_THINK
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.system.simulator.agents import (
    SCHEMA,
    THINKS,
    TOOLS,
    chat,
    choices,
    continued,
    expected,
    find_chat,
    seen,
)

STREAMING = Config("decode", parser="streaming")
OPENED = {"chat_template_kwargs": {"thinking": True}}
USAGE = {"stream_options": {"include_usage": True}}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("tokens_per_step", [1, 4])
async def test_the_oracle_knows_every_reply(rig, parser, tokens_per_step):
    engine = await rig.sim("decode", parser=parser, tokens_per_step=tokens_per_step)
    for fields in (THINKS, TOOLS, OPENED | TOOLS, THINKS | AS_JSON, THINKS | {"stop": " and"}):
        body = chat(**fields)
        streamed = await engine.client.post(body | USAGE, CHAT)
        right = right_reply(CHAT, body, engine.config)
        assert seen(choices(streamed)) == expected(right)
        assert streamed.usage.items() >= right.usage.items()
        assert [i for one in choices(streamed)[1:] for i in one["token_ids"]] == right.token_ids
        body["stream"] = False
        whole = await engine.client.post(body, CHAT)
        assert seen(whole.json["choices"]) == expected(right_reply(CHAT, body, engine.config))
        assert "stop" in fields or seen(whole.json["choices"]) == expected(right)


@pytest.mark.parametrize("parser", PARSERS)
async def test_a_parser_leaves_plain_requests_alone(rig, parser):
    client = (await rig.sim("decode", parser=parser)).client
    for path in (COMPLETIONS, CHAT, MESSAGES, RESPONSES):
        answer = await client.post(question(path, "a", stream=True), path)
        assert answer.texts == [right_answer(path, "a")]


@pytest.mark.parametrize("fields", [THINKS, TOOLS, THINKS | TOOLS, OPENED | TOOLS])
@pytest.mark.parametrize("text", "abcd")
def test_any_part_of_a_reply_leads_to_the_rest(fields, text):
    body = chat(text, **fields)
    right = right_reply(CHAT, body, STREAMING)
    assert all(list(json.loads(arguments)) == ["city", "days"] for _, arguments in right.calls)
    for cut in range(len(right.token_ids)):
        prompt = {"prompt": right.prompt_token_ids + right.token_ids[:cut], "max_tokens": 999}
        for path, rest in ((CHAT, continued(body, right, cut)), (COMPLETIONS, prompt)):
            assert right_reply(path, rest, STREAMING).token_ids == right.token_ids[cut:]


async def test_kv_that_is_used_twice_gives_the_wrong_reasoning(rig):
    prefiller, decoder = [await rig.sim(role, parser="streaming") for role in ("prefill", "decode")]
    body = chat(stream=False, **THINKS)
    prefill = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = (await prefiller.client.post(prefill, CHAT)).json["kv_transfer_params"]
    for is_right in (True, False):
        answer = await decoder.client.post(body | {"kv_transfer_params": params}, CHAT)
        reasoning = seen(answer.json["choices"])[0]
        assert (reasoning == right_reply(CHAT, body, STREAMING).reasoning) is is_right


def test_a_continued_parser_knows_reasoning_but_not_calls():
    body, right = find_chat(STREAMING, lambda right: len(right.calls) == 2, **THINKS, **TOOLS)

    def after(cut):
        return right_reply(CHAT, continued(body, right, cut), STREAMING)

    assert (after(2).reasoning, after(2).reasoning_tokens) == (right.reasoning[1:], 0)
    assert right.reasoning_tokens == right.token_ids.index(END_THINK) - 1
    inside = after(right.token_ids.index(CALL) + 1)
    assert (inside.calls, "</tool_call>" in inside.content) == (right.calls[1:], True)
    assert after(len(right.token_ids) - 1).finish_reason == "stop"


def test_a_prompt_that_ends_inside_a_character_is_repeated():
    body, right = find_chat(STREAMING, lambda right: "晴" in right.reasoning, **THINKS)
    cut = next(n for n in range(99) if detokenize(right.token_ids[:n]).endswith("\ufffd"))
    assert "<think>" in right_reply(CHAT, continued(body, right, cut), STREAMING).reasoning


async def test_the_variants_differ(rig):
    body = chat(**THINKS, **TOOLS)
    right = right_reply(CHAT, body, STREAMING)
    trimmed = right_reply(CHAT, body, Config("decode", parser="trimming"))
    assert trimmed.reasoning == right.reasoning.rstrip() != right.reasoning
    lost = right_reply(CHAT, continued(body, right, 3), Config("decode", parser="harmony"))
    assert (lost.reasoning, lost.calls) == ("", right.calls)
    answer = await (await rig.sim("decode", parser="buffering")).client.post(body, CHAT)
    with_calls = [one["token_ids"] for one in choices(answer) if "tool_calls" in one["delta"]]
    assert with_calls == [[END_CALL]] * len(right.calls)


async def test_hidden_reasoning_hides_the_ids(rig):
    client = (await rig.sim("decode", parser="streaming")).client
    parts = choices(await client.post(chat(include_reasoning=False, **THINKS), CHAT))
    assert seen(parts)[:2] == ("", right_reply(CHAT, chat(**THINKS), STREAMING).content)
    assert not any(part.get("token_ids") for part in parts)


async def test_stop_strings_hold_text_back_but_not_ids(rig):
    client, text = (await rig.sim("decode")).client, right_answer(COMPLETIONS, "a", 16)
    stop = text[20:32]
    body = {"prompt": "a", "stream": True, "return_token_ids": True, "stop": [stop]}
    first, *_, last = parts = choices(await client.post(body))
    assert (first["text"], len(first["token_ids"])) == ("", 1)
    assert (last["finish_reason"], last["stop_reason"]) == ("stop", stop)
    assert "".join(part["text"] for part in parts) == text[:20]
    assert (await client.post(body | {"include_stop_str_in_output": True})).texts == [text[:32]]
    assert (await client.post(body | {"min_tokens": 16})).texts == [text]
    assert (await client.post(body | {"n": 2})).texts == [text[:20]] * 2


@pytest.mark.parametrize(("parser", "leaks"), [("streaming", True), ("buffering", False)])
def test_a_stop_string_can_part_a_mark_from_its_id(parser, leaks):
    right = right_reply(CHAT, chat(stop="XXXX", **THINKS), Config("decode", parser=parser))
    assert right.content.startswith("nk>") is leaks


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (AS_JSON, "stop"),
        ({"response_format": {"type": "json_object"}}, "stop"),
        (TOOLS | {"tool_choice": "required"}, "tool_calls"),
        (
            TOOLS | {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
            "stop",
        ),
    ],
)
def test_a_grammar_starts_at_its_root(fields, reason):
    body = chat(**THINKS, **fields)
    right = right_reply(CHAT, body, STREAMING)
    assert json.loads(right.content or right.calls[0][1])
    assert right.finish_reason == reason
    root = right.token_ids.index(END_THINK) + 1
    for cut in (3, root):
        rest = right_reply(CHAT, continued(body, right, cut), STREAMING)
        assert rest.token_ids == right.token_ids[cut:]
    again = right_reply(CHAT, continued(body, right, root + 4), STREAMING)
    assert again.token_ids[0] == right.token_ids[root]


async def test_whole_messages_and_responses_have_blocks(rig):
    client = (await rig.sim("decode", parser="streaming")).client
    tools = {"tools": [{"name": "f", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    reply = (await client.post(question(MESSAGES, "a", 500) | tools, MESSAGES)).json
    assert [block["type"] for block in reply["content"]][:3] == ["thinking", "text", "tool_use"]
    assert reply["stop_reason"] == "tool_use"
    tools = {"tools": [{"type": "function", "name": "f"}], "reasoning": {"effort": "low"}}
    reply = (await client.post({"input": "a"} | tools, RESPONSES)).json
    assert [item["type"] for item in reply["output"]][:3] == [
        "reasoning",
        "message",
        "function_call",
    ]
    assert reply["status"] == "completed"


@pytest.mark.parametrize("events", [0, 1, 2, 7, 8])
async def test_a_stream_can_be_cut_after_any_event(rig, events):
    engine, received = await rig.sim("decode"), []
    engine.routes.faults.add(Fault("cut", after_events=events))

    async def read():
        body = question(CHAT, "a", stream=True)
        async with rig.http.post(engine.client.url + CHAT, json=body) as response:
            async for data in response.content.iter_any():
                received.append(data)

    with pytest.raises(aiohttp.ClientPayloadError):
        await read()
    assert b"".join(received).count(b"\n\n") == events
