import asyncio
import json
import re

import pytest

from tests.support.mock_engine import KV_PARAMS, SALT, decoded, prefilled
from tests.support.rig import CHAT, RESPONSES


@pytest.fixture
async def prefiller(rig):
    return await rig.mock(prefilled)


@pytest.fixture
async def decoder(rig):
    return await rig.mock(decoded)


@pytest.fixture
async def start(rig, prefiller, decoder):
    async def start(*flags):
        pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address, *flags)
        await pd.until_serving()
        return pd

    return start


async def test_the_prefill_is_one_token_and_the_decode_is_the_clients(start, prefiller, decoder):
    prompt = {"messages": [{"role": "user", "content": "hi"}], "tools": [], "cache_salt": "s"}
    limits = {"max_completion_tokens": 200, "min_tokens": 100}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    await (await start()).post(prompt | limits | streaming, CHAT)
    [prefill], [decode] = prefiller.requests, decoder.requests
    assert prefill.json == prompt | {
        "max_tokens": 1,
        "max_completion_tokens": 1,
        "min_tokens": 1,
        "stream": False,
        "kv_transfer_params": {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "remote_engine_id": None,
            "remote_block_ids": None,
            "remote_host": None,
            "remote_port": None,
        },
    }
    assert decode.json == prompt | limits | streaming | {
        "kv_transfer_params": KV_PARAMS,
        "return_token_ids": True,
        "cache_salt": SALT,
    }
    assert prefill.target == decode.target == CHAT


async def test_a_response_has_its_own_limit_and_carries_its_id_in_the_body(
    start, prefiller, decoder
):
    body = {"input": "hi", "max_output_tokens": 9, "store": True, "request_id": "mine"}
    await (await start("--connector", "shared-storage")).post(body, RESPONSES)
    [prefill], [decode] = prefiller.requests, decoder.requests
    request_id = f"resp_{decode.headers['x-request-id']}"
    assert decode.json == body | {"request_id": request_id, "cache_salt": SALT}
    assert prefill.json == decode.json | {
        "max_output_tokens": 1,
        "ignore_eos": True,
        "store": False,
        "stream": False,
    }


async def test_kv_parameters_pass_untouched(start, prefiller, decoder):
    params = b'{"expiry": 1798173378.100, "ids": [[1, 2]], "unknown": 18446744073709551616}'
    prefiller.answer = lambda request: request.reply(b'{"kv_transfer_params":%b}' % params)
    await (await start()).post()
    assert params in decoder.requests[0].body


async def test_both_legs_share_an_id_that_no_client_chooses(start, prefiller, decoder):
    pd = await start()
    for _ in range(2):
        await pd.post(headers={"X-Request-Id": "same"})
    ids = [request.headers["x-request-id"] for request in prefiller.requests]
    assert ids == [request.headers["x-request-id"] for request in decoder.requests]
    assert len(set(ids)) == 2
    assert all(re.fullmatch("[0-9a-f]{32}", request_id) for request_id in ids)


@pytest.mark.parametrize("connector", ["nixl", "ascend-simple"])
@pytest.mark.parametrize("prompt", [b'"hi"', b'["a", "b"]'])
async def test_clients_cannot_steer_engines(start, prefiller, decoder, connector, prompt):
    body = rb"""{"prompt": %b, "kv_transfer_params": {"remote_host": "steered"},
        "kv_transfer\u005fparams": "steered", "ec_transfer_params": {"peer": "steered"},
        "vllm_xargs": {"kv_transfer_params": "steered", "mine": 1}}"""
    await (await start("--connector", connector)).post(body % prompt)
    assert decoder.requests
    for request in prefiller.requests + decoder.requests:
        assert b"steered" not in request.body
        assert request.json["vllm_xargs"] == {"mine": 1}


@pytest.mark.parametrize("reply", [{}, {"kv_transfer_params": None}, {"kv_transfer_params": {}}])
async def test_without_parameters_the_decoder_gets_the_plain_body(
    start, prefiller, decoder, caplog, reply
):
    prefiller.answer = lambda request: request.reply(reply)
    pd = await start()
    for _ in range(3):
        assert (await pd.post(b'{ "prompt" : "hi" }')).texts == ["decoded"]
    assert decoder.requests[0].json == {"prompt": "hi", "cache_salt": SALT}
    assert (await pd.status())["local_prefills"]["no_kv_params"] == 3
    assert caplog.text.count("returned no kv_transfer_params") == 1


@pytest.mark.parametrize("reply", [b"<html>", b"[]", b'{"kv_transfer_params": "x"}'])
async def test_an_unreadable_prefill_is_a_502(start, prefiller, decoder, reply):
    prefiller.answer = lambda request: request.reply(reply)
    answer = await (await start()).post()
    assert answer.status == 502
    assert "a prefiller" in answer.error
    assert decoder.requests == []


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_the_prefillers_refusal_is_the_clients_answer(start, prefiller, decoder, status):
    prefiller.answer = lambda request: request.reply(b'{"error": "no"}', status)
    answer = await (await start()).post({"prompt": "hi", "stream": True})
    assert (answer.status, answer.body) == (status, b'{"error": "no"}')
    assert (len(prefiller.requests), decoder.requests) == (3 if status == 500 else 1, [])


@pytest.mark.parametrize(
    ("fields", "prefills"),
    [
        ({"prompt": ["a", "b"]}, 0),
        ({"prompt": [[1], [2]]}, 0),
        ({"prompt": "a", "n": 2}, 0),
        ({"prompt": "a", "n": "2"}, 0),
        ({"prompt": "a", "n": 2.0}, 0),
        ({"prompt": "a", "best_of": 2}, 0),
        ({"prompt": "a", "use_beam_search": True}, 0),
        ({"prompt": "a", "prompt_embeds": "AAAA"}, 0),
        ({"prompt": "a", "n": 1}, 1),
        ({"prompt": "a", "n": None}, 1),
        ({"prompt": ["a, b"]}, 1),
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": [[1, 2, 3]]}, 1),
    ],
)
async def test_several_sequences_never_share_parameters(
    start, prefiller, decoder, fields, prefills
):
    pd = await start()
    await pd.post(json.dumps(fields, indent=2).encode())
    assert len(prefiller.requests) == prefills
    assert decoder.requests[0].json == fields | {"cache_salt": SALT} | (
        {"kv_transfer_params": KV_PARAMS} if prefills else {}
    )
    assert (await pd.status())["local_prefills"]["several_sequences"] == 1 - prefills


async def test_ascend_simple_always_runs_both_legs(start, prefiller, decoder):
    pd = await start("--connector", "ascend-simple")
    body = b'{"prompt": "a", "max_tokens": 9}'
    await pd.post(body)
    [prefill], [decode] = prefiller.requests, decoder.requests
    assert prefill.json == json.loads(body) | {"max_tokens": 1, "min_tokens": 1, "stream": False}
    assert decode.body == body
    assert prefill.headers["x-request-id"] == decode.headers["x-request-id"]
    assert re.fullmatch(
        f"___prefill_addr_{prefiller.address}___decode_addr_{decoder.address}_[0-9a-f]{{32}}",
        decode.headers["x-request-id"],
    )


async def test_a_client_that_leaves_during_prefill(start, rig, prefiller, decoder):
    prefiller.answer = None
    pd = await start()
    _, writer = await pd.connect()
    prefill = await prefiller.next_request()
    assert [member["in_flight"] for member in (await pd.status())["members"]] == [1, 1]
    writer.close()
    await asyncio.wait_for(prefill.closed.wait(), 5)
    await rig.books_at_zero()
    assert decoder.requests == []


async def test_engines_get_our_key(start, prefiller, decoder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    await (await start()).post(headers={"Authorization": "Bearer theirs"})
    keys = [request.headers["authorization"] for request in prefiller.requests + decoder.requests]
    assert keys == ["Bearer ours"] * 2


async def test_nesting_near_the_limit_is_never_our_500(start):
    pd = await start()
    for depth in range(940, 1010):
        body = b'{"kv_transfer_params":1,"prompt":%b}' % (b"[" * depth + b"]" * depth)
        assert (await pd.post(body)).status in (200, 400)
