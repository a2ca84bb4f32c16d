"""The tools, input items and endings of Messages and Responses."""

import json

import pytest

from engine_sim.api.custom_input import input_so_far
from engine_sim.config import Config
from engine_sim.oracle import right_reply
from tests.support.replies import question
from tests.support.rig import MESSAGES, RESPONSES
from tests.system.simulator.agents import SCHEMA

FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
CUSTOM = {"type": "custom", "name": "patch"}
WITH_GRAMMAR = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
TOOLS = {"tools": [{"name": "f", "input_schema": SCHEMA}]}
PARSED = Config("decode", parser="streaming", version="0.36")


def space(*tools):
    return {"type": "namespace", "name": "n", "description": "", "tools": list(tools)}


def responses(*tools, **fields):
    return {"input": "a", "stream": True, "tools": list(tools)} | fields


def messages(text="a", **fields):
    return question(MESSAGES, text, 300, stream=True) | TOOLS | fields


def with_two_calls(config):
    bodies = (messages(f"q{number}") for number in range(50))
    return next(body for body in bodies if len(right_reply(MESSAGES, body, config).calls) == 2)


async def test_a_namespace_is_joined_for_the_model_and_split_for_the_client(rig):
    engine = await rig.sim("decode", parser="streaming")
    body = responses(space(FUNCTION), {"type": "web_search"})
    flat = responses(FUNCTION | {"name": "n__f"})
    assert right_reply(RESPONSES, body, PARSED) == right_reply(RESPONSES, flat, PARSED)
    *_, arguments, done, last = (await engine.client.post(body, RESPONSES)).events
    assert (arguments["name"], done["item"]["name"], done["item"]["namespace"]) == ("f", "f", "n")
    assert last["response"]["output"][-1] == done["item"]


async def test_a_custom_tool_streams_its_input_unescaped(rig):
    engine = await rig.sim("decode", parser="streaming")
    body = responses(CUSTOM, tool_choice=CUSTOM)
    [(_, arguments)] = right_reply(RESPONSES, body, engine.config).calls
    _, _, added, *deltas, whole, done, _ = (await engine.client.post(body, RESPONSES)).events
    assert (added["item"]["type"], added["item"]["input"]) == ("custom_tool_call", "")
    assert {event["type"] for event in deltas} == {"response.custom_tool_call_input.delta"}
    text = "".join(event["delta"] for event in deltas)
    assert text == whole["input"] == done["item"]["input"] == json.loads(arguments)["input"]


def test_half_an_escape_is_not_shown():
    texts = ('{"inp', '{"input": "a \\', '{"input": "a \\"b\\u00', '{"input": "a\\n"}')
    assert list(map(input_so_far, texts)) == ["", "a ", 'a "b', "a\n"]


@pytest.mark.parametrize(("version", "knows"), [("0.35", False), ("0.36", True)])
async def test_what_only_the_newest_version_takes(rig, version, knows):
    client = (await rig.sim("decode", parser="streaming", version=version)).client
    item = {"type": "agent_message", "content": [{"type": "input_text", "text": "a"}]}
    for body in (responses(WITH_GRAMMAR), responses(input=[item])):
        assert (await client.post(body, RESPONSES)).status == (200 if knows else 400)
    answer = await client.post(responses(space(WITH_GRAMMAR)), RESPONSES)
    last = answer.events[-1]["response"]["output"][-1]
    wanted = ("custom_tool_call", "n") if knows else ("message", None)
    assert (last["type"], last.get("namespace")) == wanted


@pytest.mark.parametrize(("version", "status"), [("0.32", "completed"), ("0.35", "incomplete")])
async def test_how_a_response_ends_at_its_limit(rig, version, status):
    client = (await rig.sim("decode", version=version)).client
    *_, done, last = (await client.post(question(RESPONSES, "a", stream=True), RESPONSES)).events
    assert (done["item"]["status"], last["type"]) == (status, f"response.{status}")
    assert last["response"]["status"] == "incomplete"
    assert last["response"]["output"] == [done["item"]]


@pytest.mark.parametrize(
    ("item", "name"),
    [
        ({"type": "reasoning"}, "summary"),
        ({"type": "function_call", "name": "f"}, "arguments"),
        ({"type": "function_call_output"}, "output"),
        ({"type": "custom_tool_call", "name": "f"}, "input"),
        ({"type": "custom_tool_call_output"}, "output"),
        ({"type": "agent_message"}, "content"),
    ],
)
def test_items_without_a_role_reach_the_prompt(item, name):
    def prompt(text, call_id):
        value = [{"text": text}] if name in ("summary", "content") else text
        body = {"input": [item | {name: value, "call_id": call_id}]}
        return right_reply(RESPONSES, body, PARSED).prompt_token_ids

    assert prompt("a", "1") == prompt("a", "2") != prompt("b", "1")


@pytest.mark.parametrize(
    ("fields", "reason", "stop"),
    [
        ({"stop_sequences": ["</tool_call>"]}, "tool_use", None),
        ({"stop_sequences": ["days"]}, "stop_sequence", "days"),
        ({"max_tokens": 25}, "max_tokens", None),
    ],
)
async def test_the_order_of_stop_reasons(rig, fields, reason, stop):
    client = (await rig.sim("decode", parser="trimming")).client
    answer = await client.post(messages(tool_choice={"type": "any"}, **fields), MESSAGES)
    assert answer.events[-2]["delta"] == {"stop_reason": reason, "stop_sequence": stop}


async def test_text_that_arrives_during_a_call_gets_its_own_block(rig):
    engine = await rig.sim("decode", parser="interleaving")
    events = (await engine.client.post(with_two_calls(engine.config), MESSAGES)).events
    blocks = [event for event in events if "content_block" in event][-3:]
    assert [one["content_block"]["type"] for one in blocks] == ["tool_use", "text", "tool_use"]
    _, delta, _ = (event for event in events if event.get("index") == blocks[1]["index"])
    assert delta["delta"]["text"] == "\n"


def test_parallel_calls_can_be_turned_off():
    single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    assert len(right_reply(MESSAGES, with_two_calls(PARSED) | single, PARSED).calls) == 1


@pytest.mark.parametrize(("thinking", "reasons"), [(None, True), ({"type": "disabled"}, False)])
def test_an_effort_turns_thinking_on_unless_it_is_disabled(thinking, reasons):
    body = messages(output_config={"effort": "low"}, thinking=thinking)
    assert bool(right_reply(MESSAGES, body, PARSED).reasoning) is reasons
