"""A decoder is given the prefiller's token ids, wherever its reply cannot change."""

import pytest

from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from tests.support.cluster import KV_CONNECTORS, start_cluster
from tests.support.mock_engine import KV_PARAMS, decoded
from tests.support.replies import question, right_answer, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES

FROM_100 = ("--tokenize-once-from", 100)
TEXT = words(400)


async def is_tokenized_once(cluster, path=CHAT, text=TEXT, stream=False, **fields):
    before = cluster.decoded("prompt_tokens_tokenized")
    body = question(path, text, stream=stream) | fields
    answer, expected = (
        await cluster.pd.post(body, path),
        await cluster.prefillers[0].client.post(body, path),
    )
    assert (answer.status, answer.texts) == (200, expected.texts)
    return cluster.decoded("prompt_tokens_tokenized") == before


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_by_default_only_a_long_prompt_is(rig, way):
    cluster = await start_cluster(rig, "nixl", way=way)
    for path in (CHAT, COMPLETIONS):
        for stream in (False, True):
            assert await is_tokenized_once(cluster, path, words(9000), stream)
    assert not await is_tokenized_once(cluster, text=words(4000))
    assert not await is_tokenized_once(cluster, MESSAGES, words(9000))
    answer = await cluster.pd.post(question(CHAT, words(9000)), CHAT)
    assert answer.json["prompt_token_ids"] is None


@pytest.mark.parametrize("connector", KV_CONNECTORS)
async def test_every_connector_whose_prefill_comes_first(rig, connector):
    cluster = await start_cluster(rig, connector, *FROM_100)
    for path in (CHAT, COMPLETIONS):
        answer = await cluster.pd.post(question(path, TEXT), path)
        assert answer.texts == [right_answer(path, TEXT)]
    is_first = CONNECTORS[connector].mode in (HandoffMode.PREFILL_FIRST, HandoffMode.GATED)
    assert (cluster.decoded("prompt_tokens_tokenized") == 0) == is_first
    assert cluster.decoded("prompt_tokens_computed") == 0


async def test_not_where_the_decoder_may_need_the_text(rig):
    cluster = await start_cluster(rig, "nixl", *FROM_100)
    assert await is_tokenized_once(cluster, echo=False, seed=1, stop=["x"])
    image = {"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}
    for fields in (
        {"echo": True},
        {"return_prompt_text": True},
        {"truncate_prompt_tokens": -1},
        {"a_field_of_a_later_version": 1},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}, image]}]},
    ):
        assert not await is_tokenized_once(cluster, **fields), fields


@pytest.mark.parametrize("limit", [200, " 200"])
async def test_a_reply_that_cannot_fit_is_still_refused(rig, limit):
    prefiller, decoder = [await rig.sim(role, max_model_len=500) for role in ("prefill", "decode")]
    pd = await rig.pd("--prefill", prefiller.spec, "--decode", decoder.spec, *FROM_100)
    await pd.until_serving()
    answer = await pd.post(body := question(CHAT, TEXT, limit), CHAT)
    assert (answer.status, answer.body) == (400, (await decoder.client.post(body, CHAT)).body)


async def test_an_old_decoder_gets_ids_only_for_a_completion(rig):
    cluster = await start_cluster(rig, "nixl", *FROM_100, version="0.18")
    assert await is_tokenized_once(cluster, COMPLETIONS)
    assert not await is_tokenized_once(cluster, CHAT)


@pytest.mark.parametrize("ids", [None, [], [1, 2], [1, 2, -3], [1, 2, "3"], [1, 2, 3.5]])
async def test_ids_that_are_not_the_prompts_are_not_passed_on(rig, ids):
    reply = {"choices": [{"text": "x"}], "kv_transfer_params": KV_PARAMS, "prompt_token_ids": ids}
    prefiller = await rig.mock(lambda one: one.reply(reply | {"usage": {"prompt_tokens": 3}}))
    decoder = await rig.mock(decoded)
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address, *FROM_100)
    await pd.until_serving()
    assert (await pd.post(question(CHAT, TEXT), CHAT)).status == 200
    assert prefiller.requests[0].json["return_token_ids"]
    assert decoder.requests[0].json["kv_transfer_params"] == KV_PARAMS


@pytest.mark.parametrize("link", ["auto", "http"])
async def test_a_body_that_the_ids_take_over_a_limit_is_sent_without_them(rig, link):
    prefiller, decoder = [await rig.sim(role) for role in ("prefill", "decode")]
    pd = await rig.pd("--prefill", prefiller.spec, "--link", link, *FROM_100)
    await rig.dp("--rank", decoder.spec, "--max-body-size", "200KiB", pd=pd)
    await pd.until_serving()
    await pd.until_decoders_use("link" if link == "auto" else "http")
    answer = await pd.post(question(CHAT, text := words(25_000)), CHAT)
    assert answer.texts == [right_answer(CHAT, text)]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_such_a_stream_can_be_resumed(rig, path):
    cluster = await start_cluster(rig, "nixl", *FROM_100, decoders=2)
    fault = {"kind": "cut", "after_tokens": 3}
    await cluster.decoders[0].client.post(fault, "/sim/faults")
    answer = await cluster.pd.post(question(path, TEXT, 9, stream=True), path)
    assert answer.texts == [right_answer(path, TEXT, 9)]
    assert (await cluster.recovery())["resumes"] == 1
