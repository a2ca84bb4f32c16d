"""The writers against real vLLM's own events, and the corners that the simulator has not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy_core.api import CHAT, MESSAGES, RESPONSES
from proxy_core.family.translation import Untranslatable
from proxy_core.http.body import RequestBody
from proxy_core.http.events import unframed
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.translation import TRANSLATORS
from proxy_core.vllm.translation.custom_input import CustomInput
from tests.support.agents import CITY, captured, comparable, put_together
from tests.support.replies import DONE, FIXTURES, Answer, event

PARSED, PROMPT_TOKENS = FIXTURES / "parsed", 27
REAL_CHAT = (PARSED / "chat_tool_ids.sse").read_bytes()


def body_of(fields):
    return RequestBody(json.dumps(fields).encode())


def stream(data):
    return Answer(200, {}, data)


def translate(route, body, version="0.32.0", **echoed):
    """Return the chat's fields and its writer. The rendering has the shape of a real one."""
    reply = {"token_ids": [1]}
    if route is RESPONSES:
        real = stream((PARSED / "responses_tool.sse").read_bytes()).events[-1]["response"]
        reply = real | {"input_messages": [{"message": '"tokens":[9]', "tokens": [1]}]} | echoed
    translator, body = TRANSLATORS[route], body_of(body)
    rendering = translator.read_rendering(json.dumps(reply).encode())
    assert bytes(rendering.ids) == b"[1]"
    fields, writer = translator.translate(body, rendering, version, PROMPT_TOKENS, 2000)
    return json.loads(body_of({}).changed(translator.chat_fields(body) | fields).data), writer


def written(writer, chat, uses_lane=False):
    reader, pieces = READERS[CHAT], []
    for one in reader.events(chat):
        token = uses_lane and pieces and reader.sift_for(True, False)(one.raw)
        pieces.append(unframed(writer.write_token(token[1])) if token else writer.write(one))
    return stream(b"".join(pieces))


def chat_of(*deltas, finish_reason="stop", stop_reason=None):
    choices = [{"delta": delta} for delta in ({"role": "assistant"}, *deltas)]
    choices.append({"delta": {}, "finish_reason": finish_reason, "stop_reason": stop_reason})
    usage = {"choices": [], "usage": {"completion_tokens": 3, "total_tokens": 30}}
    events = [{"id": "a", "model": "m", "choices": [choice]} for choice in choices]
    return b"".join(map(event, [*events, usage])) + DONE


def call(arguments, name=None, index=0):
    first = {"id": f"call-{index}"} if name else {}
    return {
        "tool_calls": [first | {"index": index, "function": {"name": name, "arguments": arguments}}]
    }


@pytest.mark.parametrize("uses_lane", [False, True])
@pytest.mark.parametrize(("route", "name"), [(MESSAGES, "messages"), (RESPONSES, "responses")])
def test_a_real_chat_becomes_the_real_events_of_the_other_route(route, name, uses_lane):
    body = json.loads((PARSED / f"{name}_tool.request.json").read_text())["body"]
    right = stream((PARSED / f"{name}_tool.sse").read_bytes())
    _, writer = translate(route, body)
    assert comparable(written(writer, REAL_CHAT, uses_lane)) == comparable(right)


@pytest.mark.parametrize(
    ("deltas", "ending", "expected"),
    [
        ([call("{}", "f")], {"finish_reason": "length"}, ("max_tokens", None)),
        ([call("{}", "f")], {"stop_reason": "x"}, ("tool_use", None)),
        ([call('{"a', "f")], {"stop_reason": "x"}, ("stop_sequence", "x")),
        ([call('{"a', "f")], {}, ("tool_use", None)),
        ([{"content": "a"}], {"stop_reason": 7}, ("end_turn", None)),
    ],
)
def test_a_call_that_a_stop_string_has_cut_short_is_not_to_be_run(deltas, ending, expected):
    events = written(translate(MESSAGES, {})[1], chat_of(*deltas, **ending)).events
    assert tuple(events[-2]["delta"].values()) == expected


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_text_inside_a_call_does_not_break_it_in_two(route):
    chat = chat_of(call('{"a":', "f"), {"content": "%d %b"}, call("1}"), call("{}", "g", 1))
    seen = put_together(written(translate(route, {})[1], chat))
    assert seen == ("", "%d %b", [("f", '{"a":1}'), ("g", "{}")])


def test_codex_can_search_for_tools_from_0_35_on():
    _, body = captured()["codex: tool search"]
    echoed = {"tools": body["tools"], "tool_choice": "auto"}
    old, _ = translate(RESPONSES, body, "0.34.0", **echoed)
    new, writer = translate(RESPONSES, body, "0.35.0", **echoed)
    names = [{tool["function"]["name"] for tool in chat["tools"]} for chat in (old, new)]
    assert names[1] - names[0] == {"tool_search"}
    events = written(writer, chat_of(call('{"query"', "tool_search"), call(':"a"}'))).events
    added, done = (one["item"] for one in events[2:-1])
    assert (added["type"], added["arguments"]) == ("tool_search_call", {})
    assert (done["arguments"], done["execution"]) == ({"query": "a"}, "client")


def test_system_messages_can_add_and_remove_tools():
    tools = [{"name": name, "input_schema": {}, "defer_loading": True} for name in "ab"]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"definition": {"name": "c", "input_schema": CITY}}},
    ]
    chat, _ = translate(
        MESSAGES, {"tools": tools, "messages": [{"role": "system", "content": changes}]}
    )
    assert [tuple(tool["function"].values()) for tool in chat["tools"]] == [
        ("a", {"type": "object"}, None, None),
        ("c", CITY, None, None),
    ]


def test_the_decoders_parser_learns_of_the_effort_from_a_renderer_that_has_none():
    chat, _ = translate(MESSAGES, {"output_config": {"effort": "high"}})
    assert chat["reasoning_effort"] == "high"
    with pytest.raises(Untranslatable, match="turns thinking off"):
        translate(MESSAGES, {"thinking": {"type": "disabled"}}, "0.36.0")


def test_a_penalty_from_the_models_own_config_keeps_a_response_on_its_route():
    with pytest.raises(Untranslatable, match="presence_penalty"):
        translate(RESPONSES, {}, presence_penalty=1.5)


@given(st.text(), st.booleans(), st.lists(st.integers(1, 5), min_size=1))
def test_a_custom_tools_input_streams_whole_however_it_is_cut(text, escapes, sizes):
    arguments, custom, deltas = json.dumps({"input": text}, ensure_ascii=escapes), CustomInput(), ""
    rest = arguments
    while rest:
        size = sizes[len(rest) % len(sizes)]
        deltas, rest = deltas + custom.add(rest[:size]), rest[size:]
    assert (deltas, custom.finish(arguments)) == (text, ("", text))


@pytest.mark.parametrize("arguments", ['{"patch": "a"}', "plain text", '{"input": 1}'])
def test_arguments_of_another_shape_are_the_input(arguments):
    custom = CustomInput()
    assert (custom.add(arguments), custom.finish(arguments)) == ("", (arguments, arguments))
