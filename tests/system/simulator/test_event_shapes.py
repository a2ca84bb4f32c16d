import json

import pytest

from engine_sim.oracle import right_reply
from engine_sim.vocabulary import CALL
from tests.support.replies import FIXTURES, Answer, capture, parse_response, question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.system.simulator.agents import DERENDER, THINKS, TOOLS, chat, choices, continued, seen

PARSED = FIXTURES / "parsed"
THINKING = {
    CHAT: THINKS,
    MESSAGES: {"thinking": {"type": "adaptive"}},
    RESPONSES: {"reasoning": {"effort": "low"}},
}


def shape(value, order=list):
    """Field names and kinds of value. A response's echo of the request is left out."""
    if isinstance(value, dict):
        fields = (
            (name, item if name == "type" else shape(item, order))
            for name, item in value.items()
            if name != "tools" and not (name == "reasoning" and value.get("object") == "response")
        )
        return tuple(order(fields))
    if isinstance(value, list):
        return frozenset(shape(item, order) for item in value)
    return type(value).__name__


@pytest.mark.parametrize(
    "name", ["chat_tool", "chat_tool_ids", "chat_reasoning_ids", "messages_tool", "responses_tool"]
)
async def test_parsed_streams_have_real_vllms_events(rig, name):
    request = json.loads((PARSED / f"{name}.request.json").read_text())
    real = Answer(200, {}, (PARSED / f"{name}.sse").read_bytes())
    engine = await rig.sim("decode", model="smol", parser="streaming", version="0.32")
    route = request["route"]
    answer = await engine.client.post(
        request["body"] | THINKING[route] | {"max_tokens": 500, "max_output_tokens": 500}, route
    )
    order = list if route == CHAT else sorted
    ours, theirs = ([shape(event, order) for event in one.events] for one in (answer, real))
    assert list(dict.fromkeys(ours)) == list(dict.fromkeys(theirs))


@pytest.mark.parametrize("name", ["completions_stream_token_ids", "chat_stream_token_ids"])
async def test_plain_streams_have_real_vllms_order(rig, name):
    route, body, raw = capture(name)
    client = (await rig.sim("decode", model="smol", version="0.32")).client
    answer = await client.post(json.loads(body), route)
    assert list(map(shape, answer.events)) == list(map(shape, parse_response(raw).events))


@pytest.mark.parametrize(
    ("version", "ending", "reasoning", "takes_ids"),
    [
        ("0.11", b'"token_ids":null}],"usage":null}', "reasoning_content", False),
        ("0.18", b'"token_ids":null}],"usage":null}', "reasoning", False),
        ("0.32", b'"token_ids":null}]}', "reasoning", True),
        ("0.35", b'"weight_versions":null}],"kv_transfer_params":null}', "reasoning", True),
    ],
)
async def test_versions_differ(rig, version, ending, reasoning, takes_ids):
    client = (await rig.sim("decode", parser="streaming", version=version)).client
    assert (await client.get("/version")).json == {"version": f"{version}.0"}
    completion = await client.post(question(COMPLETIONS, "a", stream=True))
    assert completion.body.split(b"\n\n")[0].endswith(ending)
    assert choices(await client.post(chat(**THINKS), CHAT))[2]["delta"] == {reasoning: "\n"}
    answer = await client.post(chat(kv_transfer_params={"prompt_token_ids": [1]}), CHAT)
    assert (answer.events[0]["prompt_token_ids"] == [1]) is takes_ids
    assert (await client.post({"stream": True}, DERENDER)).status == (403 if takes_ids else 404)


def derendering(body, right, cut, end=None, reason="stop"):
    state = {"output_token_ids": right.token_ids[:cut], "output_chunk_lens": [1] * cut}
    choice = {"index": 0, "token_ids": right.token_ids[cut:end], "finish_reason": reason}
    return {
        "stream": True,
        "chat_request": body,
        "prompt_token_ids": right.prompt_token_ids,
        "stream_state": state | {"role_sent": True, "last_tool_call_ids": ["first"]},
        "generate_chunk": {"request_id": "x", "choices": [choice]},
    }


async def test_derender_finishes_a_call_as_real_vllm_does(rig):
    engine = await rig.sim("decode", parser="streaming", scale_out=True)
    body = chat(**THINKS, **TOOLS)
    right = right_reply(CHAT, body, engine.config)
    cut = right.token_ids.index(CALL) + 1
    assert "get_weather" in right_reply(CHAT, continued(body, right, cut), engine.config).content
    [choice] = (await engine.client.post(derendering(body, right, cut), DERENDER)).json["chunk"][
        "choices"
    ]
    assert seen([choice]) == ("", "", right.calls, "tool_calls")
    assert choice["delta"]["tool_calls"][0]["id"] == "first"
    assert engine.routes.snapshot()["derender_ids_replayed"] == cut

    real = json.loads((PARSED / "derender_inside_a_call.jsonl").read_text().splitlines()[0])
    answer = await engine.client.post(
        derendering(body, right, -8 + len(right.token_ids), -3, None), DERENDER
    )
    assert shape(answer.json) == shape(real["response"])


@pytest.mark.parametrize(
    ("version", "leaks", "at_the_limit"), [("0.32", True, "tool_calls"), ("0.35", False, "length")]
)
async def test_derender_has_each_versions_quirks(rig, version, leaks, at_the_limit):
    engine = await rig.sim("decode", parser="streaming", scale_out=True, version=version)

    async def rest(body, *ending):
        call = derendering(body, right_reply(CHAT, body, engine.config), 0, *ending)
        return seen((await engine.client.post(call, DERENDER)).json["chunk"]["choices"])

    assert (await rest(chat(**THINKS)))[1].endswith("<|im_end|>") is leaks
    assert (await rest(chat(**TOOLS), -5, "length"))[3] == at_the_limit


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_request": None},
        {"prompt_token_ids": None},
        {"stream_state": {"output_token_ids": [1], "output_chunk_lens": [2]}},
        {"generate_chunk": {"choices": [{"index": 0}, {"index": 1}]}},
    ],
)
async def test_derender_refuses_an_incomplete_call(rig, fields):
    engine = await rig.sim("decode", parser="streaming", scale_out=True)
    call = derendering(chat(), right_reply(CHAT, chat(), engine.config), 1)
    assert (await engine.client.post(call | fields, DERENDER)).status == 400
