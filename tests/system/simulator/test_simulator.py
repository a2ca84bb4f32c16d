import asyncio

import pytest

from tests.support.replies import capture, parse_response, right_text
from tests.support.waiting import until

AS_JSON = {"Content-Type": "application/json"}
PREFILL = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(value[0])] if isinstance(value, list) and value else type(value).__name__


@pytest.mark.parametrize(
    "name",
    [
        "completions",
        "chat",
        "chat_token_ids",
        "completions_stream",
        "chat_stream",
        "completions_stream_token_ids",
        "chat_stream_token_ids",
        "pd_short_1_prefill",
        "pd_messages_1_prefill",
        "messages_stream",
        "pd_responses_1_prefill",
        "responses_stream",
        "tokenize",
    ],
)
async def test_replies_have_real_vllms_shape(rig, name):
    route, body, raw = capture(name)
    real, engine = parse_response(raw), await rig.sim("prefill", model="smol")
    answer = await engine.client.post(body, route, AS_JSON)
    assert answer.headers["content-type"] == real.headers["content-type"]
    if "stream" in name:
        assert list(map(shape, answer.events)) == list(map(shape, real.events))
    else:
        assert shape(answer.json) == shape(real.json)
    assert b"simulated" in answer.body or "completions" not in route


@pytest.mark.parametrize(
    "name",
    [
        "completions_400_min_tokens_over_max",
        "completions_400_max_tokens_too_large",
        "completions_400_too_long",
        "chat_400_stream_options_without_stream",
        "completions_404_unknown_model",
        "messages_404_unknown_model",
    ],
)
async def test_refusals_are_real_vllms(rig, name):
    route, body, raw = capture(name)
    engine = await rig.sim("decode", model="smol", max_model_len=2048)
    answer = await engine.client.post(body, route, AS_JSON)
    assert (answer.status, answer.body) == (parse_response(raw).status, parse_response(raw).body)


async def test_kv_parameters_work_once_and_for_one_prompt(rig):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")

    async def hand_off(prompt):
        params = (await prefiller.client.post({"prompt": prompt, **PREFILL})).json
        return {"prompt": prompt, "kv_transfer_params": params["kv_transfer_params"]}

    decode = await hand_off("Japan")
    assert (await decoder.client.post(decode)).texts == [right_text("Japan", 16)]
    assert (await decoder.client.post(decode)).texts != [right_text("Japan", 16)]
    both = await decoder.client.post(await hand_off(["Italy", "Spain"]))
    assert both.texts == [right_text("Italy", 16)] * 2 != [right_text("Spain", 16)] * 2


async def test_kv_parameters_expire(rig):
    prefiller, decoder = await rig.sim("prefill", kv_lease=0.01), await rig.sim("decode")
    params = (await prefiller.client.post({"prompt": "a", **PREFILL})).json["kv_transfer_params"]
    await until(lambda: prefiller.routes.snapshot()["kv_expired"])
    answer = await decoder.client.post({"prompt": "a", "kv_transfer_params": params})
    assert answer.texts != [right_text("a", 16)]

    await prefiller.stop()
    body = {"prompt": "a", "kv_transfer_params": params}
    assert (await decoder.client.post(body)).status == 500
    failure, done = (await decoder.client.post(body | {"stream": True})).events
    assert (failure["error"]["code"], done) == (500, "[DONE]")


async def test_an_ascend_decoder_cannot_prefill_for_itself(rig):
    decoder = await rig.sim("decode", connector="ascend-simple")
    assert (await decoder.client.post({"prompt": "a"})).texts != [right_text("a", 16)]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_aborts_the_request(rig, stream):
    engine = await rig.sim("decode")
    posting = engine.client.posting({"prompt": "a", "max_tokens": 99999, "stream": stream})
    await until(lambda: engine.routes.snapshot()["running"])
    posting.cancel()
    await until(lambda: engine.routes.snapshot()["aborted"])
    assert engine.routes.snapshot()["running"] == 0


async def test_faults_are_scripted_over_http(rig):
    client = (await rig.sim("decode")).client
    assert (await client.post({"kind": "typo"}, "/sim/faults")).status == 400
    for fault in (
        {"kind": "refuse", "status": 503},
        {"kind": "error_event", "after_tokens": 2},
        {"kind": "unhealthy"},
    ):
        await client.post(fault, "/sim/faults")
    assert (await client.post()).status == (await client.get("/health")).status == 503
    events = (await client.post({"prompt": "a", "stream": True})).events
    assert ["error" in event for event in events] == [False, False, True, False]
    await client.ask("DELETE", "/sim/faults")
    answers = await asyncio.gather(client.post(), client.get("/health"))
    assert [answer.status for answer in answers] == [200, 200]
    assert (await client.get("/sim/stats")).json["requests"] == 3
