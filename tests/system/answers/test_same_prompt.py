"""A decoder is given KV only of its own prompt, and only by a prefiller that it pulls from."""

import random

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster, stat
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.system.fleet.parts import all_up, findings

CUTS = [(COMPLETIONS, {"truncate_prompt_tokens": -1}), (RESPONSES, {"truncation": "auto"})]


@pytest.mark.parametrize(("path", "fields"), CUTS)
async def test_a_prompt_that_is_cut_to_fit_is_not_handed_off(rig, path, fields):
    cluster = await start_cluster(rig, "nixl", version="0.26", max_model_len=256)
    body = question(path, words(400), 100) | fields
    alone = await cluster.decoders[0].client.post(body | {"cache_salt": "alone"}, path)
    assert (await cluster.pd.post(body, path)).texts == alone.texts
    assert await cluster.local_prefills() == {"truncation": 1}


async def test_it_is_refused_where_decoders_cannot_prefill(rig):
    cluster = await start_cluster(rig, "ascend-simple")
    refused = await cluster.pd.post({"prompt": "a", "truncate_prompt_tokens": -1})
    assert (refused.status, "truncate_prompt_tokens" in refused.error) == (400, True)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, {}), (CHAT, {"logprobs": False, "unknown": 1}), (MESSAGES, {}), (RESPONSES, {})],
)
async def test_engines_whose_templates_differ(rig, path, fields, stream):
    prefiller, decoder = await rig.sim("prefill", parser="streaming"), await rig.sim("decode")
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    tools = {
        CHAT: [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        MESSAGES: [{"name": "f", "input_schema": {"type": "object"}}],
        RESPONSES: [{"type": "function", "name": "f", "parameters": {}}],
    }
    answer = await pd.post(
        question(path, "a b", stream=stream) | fields | {"tools": tools[path]}, path
    )
    assert answer.texts == [right_answer(path, "a b")]
    assert [one["member"] for one in findings(await pd.status(), "prompt")] == [decoder.address]


async def test_a_chat_with_a_picture_is_not_resumed(rig):
    cluster = await start_cluster(rig, "nixl", decoders=2)
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": None, "uuid": "1"}]
    body = question(CHAT, "a", 9, True) | {"messages": [{"role": "user", "content": parts}]}
    assert "media" in (await cluster.pd.post(body, CHAT)).events[-1]["error"]["message"]
    assert stat(cluster.decoders, "requests") == [1, 0]


@pytest.mark.parametrize("flags", [("--decode-policy", "auto"), ("--max-local-prefill", 100)])
async def test_no_prefiller_is_skipped_until_the_connector_has_worked(rig, flags):
    prefiller = await rig.sim("prefill", connector="ascend-simple")
    decoder = await rig.sim("decode", connector="ascend-simple", kv_sources=(prefiller.address,))
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address, *flags)
    await all_up(pd)
    for text in "abcdef":
        assert (await pd.post(question(COMPLETIONS, text))).texts == [right_text(text, 6)]


@pytest.mark.parametrize(
    "fields",
    [{"prompt": ["a", "a"]}, {"truncate_prompt_tokens": -1}, {"prompt_logprobs": 1}],
    ids=str,
)
async def test_nor_for_a_first_request_that_could_not_be_handed_off(rig, fields):
    prefiller = await rig.sim("prefill", connector="ascend-simple")
    decoder = await rig.sim("decode", connector="ascend-simple", kv_sources=(prefiller.address,))
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    assert set((await pd.post(question(COMPLETIONS, "a") | fields)).texts) == {right_text("a", 6)}


async def miswired(rig, prefillers, known):
    engines = [await rig.sim("prefill", connector="ascend-simple") for _ in range(prefillers)]
    sources = tuple(one.address for one in engines[:known])
    decoder = await rig.sim("decode", connector="ascend-simple", kv_sources=sources)
    members = (*(f"--prefill={one.address}" for one in engines), f"--decode={decoder.address}")
    pd = await rig.pd("--connector", "ascend-simple", "--outage-grace", 0, *members)
    await all_up(pd)
    return pd, engines, decoder


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
async def test_a_prefiller_that_the_decoder_does_not_pull_from(rig, stream):
    pd, prefillers, _ = await miswired(rig, 2, known=1)
    for text in "abcdef":
        answer = await pd.post(question(CHAT, text, stream=stream), CHAT)
        assert answer.texts == [right_answer(CHAT, text)]
    assert stat(prefillers, "requests") == [6, 1]
    [finding] = findings(await pd.status(), "pair")
    assert prefillers[1].address in finding["problem"]


async def test_the_check_names_that_pair(rig):
    pd, prefillers, decoder = await miswired(rig, 3, known=2)
    # The check's prompts are random, and for one in 32 the simulator's garbage begins rightly.
    random.seed(0)
    [report] = (await pd.post(b"", "/check")).json["deployments"]
    [fault] = [one for one in report["findings"] if one["level"] == "fault"]
    assert (fault["member"], prefillers[2].address in fault["problem"]) == (decoder.address, True)


async def test_without_a_pair_that_works_there_is_an_error(rig):
    pd, _, _ = await miswired(rig, 1, known=0)
    refused = await pd.post()
    assert (refused.status, "pulls KV" in refused.error) == (503, True)


async def test_a_forced_first_token_proves_no_pair(rig):
    def saying(text):
        return lambda it: it.reply({"choices": [{"text": text(it), "finish_reason": "length"}]})

    prefiller, decoder = (
        await rig.mock(saying(lambda _: "{")),
        await rig.mock(saying(lambda _: "{z")),
    )
    prefiller.answer_question = saying(lambda request: request.json["prompt"][0])
    members = ("--prefill", prefiller.address, "--decode", decoder.address)
    pd = await rig.pd("--connector", "ascend-simple", "--outage-grace", 0, *members)
    await all_up(pd)
    answer = await pd.post({"prompt": "a", "response_format": {"type": "json_object"}})
    assert answer.status == 503


async def test_a_pair_that_works_is_asked_nothing(rig):
    pd, prefillers, decoder = await miswired(rig, 2, known=2)
    for text in "abcd":
        assert (await pd.post(question(COMPLETIONS, text))).texts == [right_text(text, 6)]
    assert stat([*prefillers, decoder], "probes") == [0, 0, 0]


@pytest.mark.parametrize(
    "fields",
    [{"previous_response_id": "resp_1"}, {"conversation": {"id": "c"}}, {"background": True}],
    ids=str,
)
async def test_a_response_that_needs_a_store_is_refused(rig, fields):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock(decoded)
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    refused = await pd.post({"input": "a"} | fields, RESPONSES)
    assert (refused.status, "send the whole conversation" in refused.error) == (400, True)
    assert prefiller.requests == []
    unset = {"store": True, "background": False, "conversation": None, "previous_response_id": None}
    assert (await pd.post({"input": "a"} | unset, RESPONSES)).status == 200


async def test_newer_fields_of_a_response(rig):
    cluster = await start_cluster(rig, "nixl", version="0.36")
    answer = await cluster.pd.post(question(RESPONSES, "a") | {"min_tokens": 5}, RESPONSES)
    assert answer.texts == [right_answer(RESPONSES, "a")]
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "mcp"}]}
    await cluster.pd.post({"input": [tools, {"role": "user", "content": "a"}]}, RESPONSES)
    assert await cluster.local_prefills() == {"builtin_tools": 1}


async def test_a_decoders_own_parameters_reach_no_client(rig):
    secret = {"kv_transfer_params": {"remote_host": "10.0.0.3"}}
    choices = {"choices": [{"text": "kv_transfer_params", "finish_reason": "stop"}]}
    prefiller = await rig.mock(prefilled)
    decoder = await rig.mock(lambda request: request.reply(choices | secret))
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    assert (await pd.post()).json == choices | {"kv_transfer_params": None}
