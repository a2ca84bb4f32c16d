"""A reply is judged by its own fields, and a 200 that is no whole answer is a failed attempt."""

import json

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import DONE, END, capture, event, parse_response, question, right_answer
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES
from tests.support.waiting import until

# JSON that a client or a model may choose, each of which looks like a sign of failure.
LOOK_ALIKES = {
    "a": {"model": "Civic", "usage": "commute"},
    "b": {"status": "cancelled", "text": "x"},
    "c": {"finish_reason": "abort", "stop_reason": "recomputed", "stop_sequence": "recomputed"},
    "d": {"delta": {"stop_reason": None}, "error": {"code": 500}},
    "e": {"delta": {"role": "assistant"}, "prompt_token_ids": [1, [2]]},
}
TOKEN = event({"choices": [{"index": 0, "text": "t", "finish_reason": None}]})


def streaming(data):
    return lambda request: (request.start_stream(), request.end_stream(data))


def compact(payload):
    return json.dumps(payload, separators=(",", ":")).encode()


async def test_a_tool_calls_input_decides_nothing(start, prefillers, decoders):
    route, body, raw = capture("pd_messages_1_prefill")
    call = {"type": "tool_use", "id": "t", "name": "f", "input": LOOK_ALIKES}
    reply = parse_response(raw).json | {"content": [call]}
    prefillers[0].answer = decoders[0].answer = lambda request: request.reply(compact(reply))
    pd = await start(only_one=True)
    assert (await pd.post(body, route)).json["content"] == [call]
    assert not any((await pd.status())["recovery"].values())


@pytest.mark.parametrize("stream", [True, False])
async def test_echoed_fields_decide_nothing(rig, stream):
    cluster = await start_cluster(rig, "nixl", way="link")
    tools = [{"type": "function", "name": "f", "parameters": LOOK_ALIKES}]
    body = question(RESPONSES, "a", stream=stream) | {"metadata": LOOK_ALIKES["b"], "tools": tools}
    answer = await cluster.pd.post(body, RESPONSES)
    assert (answer.texts, await cluster.recovery()) == ([right_answer(RESPONSES, "a")], {})
    assert compact(LOOK_ALIKES) in answer.body


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "reply",
    [b"<html>", b"", b"{}", b"[]", b'{"error": {"message": "no"}}', b'{"choices": [{"text": "ha'],
)
async def test_a_200_that_is_no_answer_is_tried_again(start, decoders, path, reply):
    decoders[0].answer = lambda request: request.reply(reply)
    pd = await start()
    assert (await pd.post(question(path, "a", stream=bool(reply)), path)).texts == ["decoded"]


async def test_a_prefill_that_is_no_answer_is_tried_again(start, prefillers, decoders):
    prefillers[0].answer = lambda request: request.reply(b"<html>")
    assert (await (await start("--connector", "ascend-simple")).post()).texts == ["decoded"]
    assert [len(engine.requests) for engine in prefillers] == [1, 1]


@pytest.mark.parametrize(
    "answer",
    [
        lambda request: request.reply({"choices": [{"text": "half", "finish_reason": None}]}),
        lambda request: request.reply({"choices": [{}]}),
        streaming(DONE),
        streaming(event({"id": "x", "error": {"code": 500}}) + DONE),
        streaming(event({"object": "error", "code": 500}) + DONE),
    ],
    ids=["no finish reason", "empty choice", "only done", "error after id", "flat error"],
)
async def test_a_reply_that_ends_before_it_began_is_tried_again(start, decoders, answer):
    decoders[0].answer = answer
    assert (await (await start()).post({"prompt": "a", "stream": True})).texts == ["decoded"]


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize(
    ("fields", "events"),
    [
        ({}, TOKEN + DONE),
        ({"n": 2}, TOKEN.replace(b'"index": 0', b'"index": 1') + END),
    ],
    ids=["one choice", "one of two"],
)
async def test_a_stream_without_a_finish_reason_ends_in_an_error(
    start, decoders, way, fields, events
):
    decoders[0].answer = streaming(events)
    answer = await (await start(way=way)).post({"prompt": "a", "stream": True} | fields)
    assert "without a finish reason" in answer.events[-1]["error"]["message"]
    assert DONE not in answer.body


async def test_a_message_stream_without_a_stop_reason_ends_in_an_error(start, decoders):
    route, body, raw = capture("messages_stream")
    events = parse_response(raw).body.split(b"\n\n")
    decoders[0].answer = streaming(b"\n\n".join(e for e in events if b"message_delta" not in e))
    assert (await (await start()).post(body, route)).events[-1]["type"] == "error"


async def test_a_response_that_was_aborted_before_any_output_is_tried_again(rig):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("abort"))
    answer = await cluster.pd.post(question(RESPONSES, "a"), RESPONSES)
    assert answer.texts == [right_answer(RESPONSES, "a")]


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("name", ["responses", "responses_stream"])
async def test_a_response_that_ends_as_its_engine_goes_down_is_not_trusted(
    start, decoders, way, name
):
    route, body, raw = capture(name)
    completed = parse_response(raw).body.replace(b'"incomplete"', b'"completed"')
    send = streaming(completed) if "stream" in name else lambda request: request.reply(completed)

    def go_down(request):
        decoders[0].health = 503
        send(request)

    decoders[0].answer = decoders[1].answer = send
    pd = await start("--probe-interval=100", way=way)
    assert [(await pd.post(body, route)).body for _ in range(2)] == [completed] * 2
    decoders[0].answer, decoders[1].answer = go_down, decoded
    answer = await pd.post(body, route)
    if answer.streamed:
        assert "went down as its reply ended" in answer.events[-2]["error"]["message"]
        assert b"response.completed" not in answer.body
    else:
        assert answer.texts == ["decoded"]


@pytest.mark.parametrize("limit", ["6", 6.0])
async def test_a_limit_in_another_spelling_holds_across_a_resume(rig, limit):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=2))
    answer = await cluster.pd.post(question(CHAT, "a", limit, stream=True) | {"stream": 1}, CHAT)
    assert answer.texts == [right_answer(CHAT, "a")]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"max_tokens": "200000"}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ],
)
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_what_only_a_decoder_would_refuse_costs_no_prefill(rig, path, fields, param):
    cluster = await start_cluster(rig, "nixl", way="link")
    body = question(path, "a") | fields
    answer = await cluster.pd.post(body, path)
    assert (answer.status, answer.json["error"]["param"]) == (400, param)
    assert cluster.prefilled("requests") == 0
    assert (await cluster.decoders[0].client.post(body, path)).status == 400


@pytest.mark.parametrize(("connector", "status"), [("nixl", 200), ("ascend-simple", 400)])
async def test_a_tool_that_the_engine_runs_gets_no_hand_off(rig, connector, status):
    cluster = await start_cluster(rig, connector)
    body = question(RESPONSES, "a") | {"tools": [{"type": "code_interpreter"}]}
    assert (await cluster.pd.post(body, RESPONSES)).status == status
    assert cluster.prefilled("requests") == 0


@pytest.mark.parametrize("way", ["plain", "node"])
@pytest.mark.parametrize("endless", ["body", "first event", "later event", "comments", "header"])
async def test_an_engine_cannot_send_without_end(rig, prefillers, decoders, way, endless):
    limit, decoders[0].answer = ("--max-reply-size", "1MiB"), None
    if way == "node":
        proxy = await rig.dp("--rank", decoders[0].address, *limit)
    else:
        engines = ("--prefill", prefillers[0].address, "--decode", decoders[0].address)
        proxy = await rig.pd(*engines, *limit, "--max-attempts", 1)
    await proxy.until_serving()
    posting = proxy.posting(question(MESSAGES, "a", stream=True), MESSAGES)
    request, filler = await decoders[0].next_request(), b"x" * 2**16
    if endless in ("body", "header"):
        request.writer.write(b"HTTP/1.1 200 OK\r\n" + (b"\r\n" if endless == "body" else b"a: "))
        send = request.writer.write
    else:
        request.start_stream()
        request.chunk(TOKEN if endless == "later event" else b": \n\n")
        send, filler = request.chunk, b": %b\n\n" % filler if endless == "comments" else filler
    await until(lambda: request.writer.is_closing() or send(filler))
    answer = await posting
    error = (answer.events[-1] if answer.streamed else answer.json)["error"]
    assert "1048576 bytes" in error["message"]
    assert answer.status == (200 if endless == "later event" else 502)


async def test_a_stream_may_be_longer_than_the_limit_of_a_reply(start, decoders):
    decoders[0].answer = streaming(TOKEN * 20_000 + END)
    answer = await (await start("--max-reply-size", "64KiB")).post({"prompt": "a", "stream": True})
    assert answer.texts == ["t" * 20_000]
