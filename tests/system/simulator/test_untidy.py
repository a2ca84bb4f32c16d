"""The ways in which vLLM is untidy: pauses, full ranks, leases, and loose spellings."""

import asyncio
import re

import pytest

from engine_sim.faults import Fault
from tests.support.replies import question, right_text, words
from tests.support.rig import MESSAGES, RESPONSES
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("skipping_clock")

ENDLESS = {"prompt": "on and on", "max_tokens": 99999}
LEASE = 0.6


def stat(engine, name):
    return engine.routes.snapshot()[name]


async def gauge(engine, name, label=""):
    page = (await engine.client.get("/metrics")).body.decode()
    return float(re.search(rf"^vllm:{name}{{.*{label}}} (\S+)", page, re.M)[1])


async def pair(rig, connector="nixl", kv_lease=30, **decoder):
    shared = {"connector": connector, "kv_lease": kv_lease}
    return await rig.sim("prefill", **shared), await rig.sim("decode", **shared, **decoder)


async def prefilled(prefiller, prompt="a"):
    """The body of the decode leg."""
    leg = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    reply = (await prefiller.client.post(leg)).json
    return {"prompt": prompt, "kv_transfer_params": reply["kv_transfer_params"]}


async def keep_busy(engine, **fields):
    posting = engine.client.posting(ENDLESS | fields)
    await until(lambda: stat(engine, "tokens"))
    return posting


async def halt(engine, how):
    if how == "stuck":
        engine.routes.faults.add(Fault("stuck"))
    else:
        assert (await engine.client.post(path=how)).status == 200


async def go_on(engine):
    engine.routes.faults.clear()
    await engine.client.post(path="/wake_up")


@pytest.mark.parametrize("how", ["/pause?mode=keep", "/pause", "/sleep", "stuck"])
async def test_a_halted_decoder_looks_well_and_reads_kv_too_late(rig, how):
    prefiller, decoder = await pair(rig, kv_lease=LEASE)
    await halt(decoder, how)
    body = await prefilled(prefiller) | {"stream": True}
    async with rig.http.post(decoder.client.url + "/v1/completions", json=body) as response:
        assert response.status == (await decoder.client.get("/health")).status == 200
        await until(lambda: stat(prefiller, "kv_expired"))
        assert await gauge(decoder, "num_requests_waiting") == 0
        assert await gauge(decoder, "engine_sleep_state", '"awake"') == (how != "/sleep")
        await go_on(decoder)
        assert (await response.read()).endswith(b"[DONE]\n\n")
    assert stat(prefiller, "kv_invalid_reads") == 1


async def test_a_frozen_core_keeps_its_gauges_and_does_not_say_if_it_is_paused(rig):
    engine = await rig.sim("decode")
    posting = await keep_busy(engine)
    await halt(engine, "stuck")
    asking = asyncio.create_task(engine.client.get("/is_paused"))
    waiting = engine.client.posting()
    await until(lambda: stat(engine, "waiting"))
    await asyncio.wait([asking], timeout=0.1)
    posting.cancel()
    await until(lambda: not stat(engine, "running"))
    assert (await gauge(engine, "num_requests_running"), asking.done()) == (1, False)
    engine.routes.faults.clear()
    assert ((await asking).json, (await waiting).status) == ({"is_paused": False}, 200)
    assert await gauge(engine, "num_requests_running") == 0


async def test_a_pause_aborts_running_and_waiting_requests(rig):
    engine = await rig.sim("decode", max_num_seqs=1)
    postings = [await keep_busy(engine), engine.client.posting()]
    await until(lambda: stat(engine, "waiting"))
    assert (await engine.client.post(path="/pause")).json == {"status": "paused"}
    assert [(await one).json["choices"][0]["finish_reason"] for one in postings] == ["abort"] * 2
    assert (await engine.client.get("/is_paused")).json == {"is_paused": True}
    assert (await engine.client.get("/is_sleeping")).json == {"is_sleeping": True}


@pytest.mark.parametrize("mode", ["wait", "keep"])
async def test_a_pause_may_spare_running_requests(rig, mode):
    engine = await rig.sim("decode")
    posting = await keep_busy(engine, max_tokens=300)
    await halt(engine, f"/pause?mode={mode}")
    await asyncio.wait([posting], timeout=0.6 if mode == "keep" else 10)
    assert posting.done() == (mode == "wait")
    await engine.client.post(path="/resume")
    assert (await posting).texts == [right_text(ENDLESS["prompt"], 300)]


async def test_only_dev_mode_has_the_pause_routes(rig):
    client = (await rig.sim("decode", dev_mode=False)).client
    assert (await client.get("/is_paused")).status == 404
    assert (await client.post(path="/sleep")).status == 404


@pytest.mark.parametrize(("connector", "renews"), [("nixl", True), ("ascend-mooncake", False)])
async def test_only_nixl_renews_leases_while_it_is_full(rig, connector, renews):
    prefiller, decoder = await pair(rig, connector, LEASE, max_num_seqs=1)
    busy = await keep_busy(decoder)
    waiting = decoder.client.posting(await prefilled(prefiller))
    # This one is never sent, so its expiry shows that the other's first lease is over.
    await prefilled(prefiller, "clock")
    await until(lambda: stat(prefiller, "kv_expired"))
    assert await gauge(decoder, "num_requests_waiting") == 1
    busy.cancel()
    assert ((await waiting).texts == [right_text("a", 16)]) == renews


async def test_wrong_kv_stays_in_the_prefix_cache_under_its_salt(rig):
    prefiller, decoder = await pair(rig)
    prompt = words(40)
    used = await prefilled(prefiller, prompt)
    await (await rig.sim("decode")).client.post(used)
    await decoder.client.post(used)

    async def is_right(text, **fields):
        answer = await decoder.client.post(await prefilled(prefiller, text) | fields)
        return answer.texts == [right_text(text, 16)]

    assert not await is_right(prompt)
    assert not await is_right(words(20) + " and another ending")
    assert await is_right(prompt, cache_salt="fresh")
    assert await is_right(words(10))


@pytest.mark.parametrize("connector", ["nixl", "ascend-mooncake"])
async def test_a_decoder_frees_kv_that_it_will_not_read(rig, connector):
    prefiller, decoder = await pair(rig, connector, max_num_seqs=1, max_num_queued_reqs=2)
    too_long = await prefilled(prefiller) | {"max_tokens": 10**9}
    assert (await decoder.client.post(too_long)).status == 400
    busy, waiting = await keep_busy(decoder), decoder.client.posting(await prefilled(prefiller))
    await until(lambda: stat(decoder, "waiting"))
    assert (await decoder.client.post(await prefilled(prefiller))).status == 503
    for mistake in ({"max_tokens": "many"}, {"stream_options": {"include_usage": True}}):
        assert (await decoder.client.post(await prefilled(prefiller) | mistake)).status == 400
    waiting.cancel()
    await until(lambda: stat(prefiller, "kv_held") == 2)
    busy.cancel()
    await until(lambda: not stat(decoder, "open"))
    assert stat(prefiller, "kv_held") == 2


@pytest.mark.parametrize("connector", ["ascend-layerwise", "mooncake"])
async def test_an_aborted_decoder_keeps_its_blocks_until_the_prefillers_word(rig, connector):
    prefiller, decoder = await pair(rig, connector)
    host, port = decoder.kv_address.split(":")
    params = {
        "transfer_id": "x",
        "remote_bootstrap_addr": f"http://{prefiller.kv_address}",
        "remote_engine_id": prefiller.routes.ranks[0].dialect.channel.engine_id,
        "metaserver": prefiller.client.url + "/nowhere",
        "remote_cached_tokens": 0,
        "remote_block_ids": [[1]],
        "remote_host": host,
        "remote_port": port,
    }

    def leg(engine, role):
        body = {"prompt": "a", "kv_transfer_params": params | {role: True}}
        return engine.client.posting(body, headers={"x-request-id": "r"})

    decode = leg(decoder, "do_remote_prefill")
    await until(lambda: stat(decoder, "waiting"))
    decode.cancel()
    await until(lambda: stat(decoder, "kv_held") == 1 and not stat(decoder, "open"))
    await leg(prefiller, "do_remote_decode")
    await until(lambda: stat(decoder, "kv_held") == stat(prefiller, "kv_held") == 0)


async def test_numbers_and_booleans_may_be_spelled_loosely(rig):
    client = (await rig.sim("decode")).client
    for limit, stream in (("6", "true"), (6.0, 1), ("6.0", "no")):
        answer = await client.post({"prompt": "a", "max_tokens": limit, "stream": stream})
        assert (answer.texts, answer.streamed) == ([right_text("a", 6)], stream != "no")
    for mistake in ({"max_tokens": 6.5}, {"max_tokens": "6e0"}, {"stream": 2}):
        assert (await client.post({"prompt": "a"} | mistake)).status == 400


async def test_responses_echo_what_the_client_chose(rig):
    chosen = {"metadata": {"status": "cancelled"}, "tools": [{"type": "function", "name": "f"}]}
    client = (await rig.sim("decode")).client
    reply = (await client.post(question(RESPONSES, "a") | chosen, RESPONSES)).json
    assert reply["metadata"] == chosen["metadata"]
    assert reply["tools"][0].items() >= chosen["tools"][0].items()


@pytest.mark.parametrize("tokens", [0, 2])
async def test_aborted_messages_lack_a_reason_and_aborted_responses_look_whole(rig, tokens):
    engine = await rig.sim("decode")
    engine.routes.faults.add(Fault("abort", after_tokens=tokens, times=-1))

    async def ask(path, stream):
        return await engine.client.post(question(path, "a", stream=stream), path)

    assert "stop_reason" not in (await ask(MESSAGES, False)).json
    assert (await ask(MESSAGES, True)).events[-2]["delta"]["stop_reason"] is None
    last_event = (await ask(RESPONSES, True)).events[-1]
    for reply in ((await ask(RESPONSES, False)).json, last_event["response"]):
        assert (reply["status"], reply["usage"]["output_tokens"]) == ("completed", tokens)


async def test_a_probe_is_counted_apart_and_meets_only_a_lasting_fault(rig):
    engine, probe = await rig.sim("decode"), {"x-request-id": "lockstep-probe-1"}
    engine.routes.faults.add(Fault("refuse"))
    assert (await engine.client.post(headers=probe)).status == 200
    names = ("probes", "requests", "tokens", "prompt_tokens_computed")
    assert [stat(engine, name) for name in names] == [1, 0, 0, 0]
    assert await gauge(engine, "generation_tokens_total") > 0
    assert (await engine.client.post()).status == 500
    engine.routes.faults.add(Fault("refuse", times=-1))
    assert (await engine.client.post(headers=probe)).status == 500
