"""Getting the token ids of Messages and Responses requests, and giving ids to them."""

import json

import pytest

from engine_sim.faults import Fault
from engine_sim.language import tokenize
from engine_sim.oracle import right_reply
from engine_sim.parsers import PARSERS
from tests.support.replies import question, right_answer, right_text
from tests.support.rig import CHAT, MESSAGES, RESPONSES
from tests.system.simulator.agents import SCHEMA, TOOLS, chat, choices, expected, seen

RENDER = "/v1/messages/render"
WEATHER = {"tools": [{"name": "get_weather", "description": "Rain?", "input_schema": SCHEMA}]}
ADAPTIVE = {"thinking": {"type": "adaptive"}}
EFFORT = {"output_config": {"effort": "high"}}
SHOWN = {"enable_response_messages": True}


@pytest.mark.parametrize("parser", PARSERS)
async def test_a_chat_with_the_rendering_gives_the_same_reply(rig, parser):
    engine = await rig.sim("decode", parser=parser, scale_out=True)
    opened = {"chat_template_kwargs": {"thinking": True}}
    for fields in ({}, ADAPTIVE, EFFORT, EFFORT | {"thinking": {"type": "disabled"}}, opened):
        body = question(MESSAGES, "a", 300, stream=True) | WEATHER | fields
        rendering = (await engine.client.post(body, RENDER)).json
        ids = {"kv_transfer_params": {"prompt_token_ids": rendering["token_ids"]}}
        small = chat("-", **TOOLS, **ids, **rendering["reasoning_parser_kwargs"])
        small["max_tokens"] = rendering["sampling_params"]["max_tokens"]
        answer = await engine.client.post(small, CHAT)
        assert seen(choices(answer)) == expected(right_reply(MESSAGES, body, engine.config))


async def test_rendering_counts_tokens_but_no_request(rig):
    engine, body = await rig.sim("decode", scale_out=True), question(MESSAGES, "a b")
    rendering = (await engine.client.post(body, RENDER)).json
    await engine.client.post(body, RENDER, headers={"x-request-id": "lockstep-probe-1"})
    assert rendering["reasoning_parser_kwargs"] is None
    stats = engine.routes.snapshot()
    names = ("render_calls", "requests", "steps", "prompt_tokens_tokenized")
    assert [stats[name] for name in names] == [1, 0, 0, len(rendering["token_ids"])]


@pytest.mark.parametrize(
    ("config", "fields", "status"),
    [
        ({}, {}, 403),
        ({"scale_out": True}, {"max_tokens": None}, 400),
        ({"scale_out": True}, {"model": "other"}, 404),
    ],
)
async def test_rendering_refuses_in_openais_shape(rig, config, fields, status):
    client = (await rig.sim("decode", **config)).client
    answer = await client.post(question(MESSAGES, "a") | fields, RENDER)
    assert (answer.status, bool(answer.error)) == (status, True)


async def test_old_versions_lack_the_rendering_and_the_raw_messages(rig):
    client = (await rig.sim("decode", version="0.26", scale_out=True)).client
    assert (await client.post(question(MESSAGES, "a"), RENDER)).status == 404
    assert not (await client.post({"input": "a"} | SHOWN, RESPONSES)).json["input_messages"]


async def test_a_fault_can_be_aimed_at_rendering(rig):
    engine, body = await rig.sim("decode", scale_out=True), question(MESSAGES, "a")
    probe = {"x-request-id": "lockstep-probe-1"}
    engine.routes.faults.add(Fault("refuse", status=503, target="render"))
    assert (await engine.client.post(body, MESSAGES)).status == 200
    assert (await engine.client.post(body, RENDER, headers=probe)).status == 200
    assert [(await engine.client.post(body, RENDER)).status for _ in "ab"] == [503, 200]
    engine.routes.faults.add(Fault("refuse", status=503, target="render", times=-1))
    assert (await engine.client.post(body, RENDER, headers=probe)).status == 503


async def test_a_response_lists_its_tokens_on_request(rig):
    engine, body = await rig.sim("decode"), question(RESPONSES, "a")
    right = right_reply(RESPONSES, body, engine.config)
    reply = (await engine.client.post(body | SHOWN, RESPONSES)).json
    assert reply["input_messages"][0]["tokens"] == right.prompt_token_ids
    output = {"message": right.content, "tokens": right.token_ids, "type": "raw_message_tokens"}
    assert reply["output_messages"] == [output]
    events = (await engine.client.post(body | SHOWN | {"stream": True}, RESPONSES)).events
    assert [events[at]["response"]["output_messages"] for at in (0, -1)] == [None, [output]]
    assert (await engine.client.post(body, RESPONSES)).json["input_messages"] is None


async def test_harmonys_messages_have_no_tokens(rig):
    client = (await rig.sim("decode", parser="harmony")).client
    reply = (await client.post(question(RESPONSES, "a") | SHOWN, RESPONSES)).json
    assert "tokens" not in reply["input_messages"][0] | reply["output_messages"][0]


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("version", "connector", "obeys"),
    [("0.26", "nixl", False), ("", "none", True), ("0.36", "nixl", True), ("0.36", "none", False)],
)
async def test_these_routes_obey_token_ids_when_a_chat_does(rig, path, version, connector, obeys):
    engine = await rig.sim("decode", version=version, connector=connector)
    ids = {"kv_transfer_params": {"prompt_token_ids": tokenize("other")}}
    answer = await engine.client.post(question(path, "hi") | ids, path)
    assert answer.texts == [right_text("other", 6) if obeys else right_answer(path, "hi")]
    assert (engine.routes.snapshot()["prompt_tokens_tokenized"] == 0) is obeys


async def test_a_response_repeats_the_request(rig):
    client = (await rig.sim("decode", version="0.35")).client
    spaces = [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": name}]}
        for name in "fg"
    ]
    same = {"instructions": "Be brief.", "parallel_tool_calls": False, "temperature": 0.5}
    body = same | {
        "input": [{"type": "additional_tools", "tools": spaces[1:]}, {"role": "user"}],
        "tools": spaces[:1],
        "tool_choice": {"type": "function", "name": "g"},
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low"},
    }
    reply = (await client.post(body, RESPONSES)).json
    assert reply.items() >= same.items()
    [space] = reply["tools"]
    assert [(tool["name"], tool["strict"]) for tool in space["tools"]] == [("f", None), ("g", None)]
    assert reply["tool_choice"] == {"type": "function", "name": "n__g"}
    assert (reply["reasoning"]["effort"], reply["reasoning"]["summary"]) == ("low", None)
    assert json.dumps(reply["text"], sort_keys=True) == '{"format": null, "verbosity": "low"}'
