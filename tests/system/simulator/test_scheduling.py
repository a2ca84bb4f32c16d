"""Who gets a seat and who gets a step's tokens, as in vLLM's scheduler."""

import asyncio
import json

import pytest

from engine_sim import language
from engine_sim.scheduler import Collective
from tests.support.replies import right_text, words
from tests.support.waiting import settled, until
from tests.system.simulator.test_untidy import ENDLESS, gauge, pair, prefilled, stat

pytestmark = pytest.mark.usefixtures("skipping_clock")

LONG = {"prompt": words(6400), "max_tokens": 1}


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_samples_take_the_free_seats_and_the_rest_wait(rig):
    engine = await rig.sim("decode", max_num_seqs=4)
    endless = engine.client.posting(ENDLESS)
    await until(lambda: stat(engine, "running") == 1)
    samples = engine.client.posting({"prompt": "hello", "max_tokens": 200, "n": 7})
    for waiting in (4, 1):
        await until(lambda waiting=waiting: stat(engine, "waiting") == waiting)
        assert await gauge(engine, "num_requests_running") == 4
        assert await gauge(engine, "num_requests_waiting") == waiting
    assert (await samples).texts == [right_text("hello", 200)] * 7
    endless.cancel()


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "abcd"), ("priority", "adcb")])
async def test_priority_orders_only_those_that_wait(rig, tmp_path, policy, order):
    log = tmp_path / "requests.jsonl"
    engine = await rig.sim("decode", max_num_seqs=1, scheduling_policy=policy, request_log=str(log))
    postings = []
    for tag, fields, headers in [
        ("a", ENDLESS | {"priority": 9}, {}),
        ("b", {"priority": 0}, {"X-Vllm-Priority": "2"}),
        ("c", {"priority": 1}, {}),
        ("d", {}, {}),
    ]:
        body, headers = {"prompt": tag} | fields, headers | {"x-sim-tag": tag}
        postings.append(engine.client.posting(body, headers=headers))
        await until(lambda: stat(engine, "running") + stat(engine, "waiting") == len(postings))
    assert stat(engine, "waiting") == 3
    postings[0].cancel()
    await asyncio.gather(*postings[1:])
    assert "".join(line["tag"] for line in logged(log)) == order
    assert [line["is_whole"] for line in logged(log)] == [False, True, True, True]


async def test_a_decoder_that_is_aborted_while_it_loads_kv_notifies_once(rig):
    source, decoder = await pair(rig, transfer_time=100)
    await prefilled(source)  # while it holds KV, a prefiller reads its notifications at once
    loading = decoder.client.posting(await prefilled(source, "b"))
    await until(lambda: stat(decoder, "prompt_tokens_pulled"))
    loading.cancel()
    await until(lambda: stat(decoder, "aborted"))
    assert await settled(lambda: gauge(source, "nixl_num_notifications_after_expiry_total")) == 0


async def prefiller(rig, **config):
    return await rig.sim("prefill", Collective(1, 0.05), max_num_batched_tokens=64, **config)


async def test_a_short_prompt_waits_behind_a_long_one_of_a_lower_priority(rig):
    engine = await prefiller(rig, scheduling_policy="priority")
    long = engine.client.posting(LONG | {"priority": 2})
    await until(lambda: stat(engine, "prompt_tokens_computed"))
    short = engine.client.posting({"prompt": "hello", "max_tokens": 1})
    await until(lambda: stat(engine, "waiting"))
    assert await gauge(engine, "num_requests_waiting_by_reason", 'reason="capacity"') == 1
    assert (await short).texts == [right_text("hello", 1)]
    assert (stat(engine, "prompt_tokens_computed"), stat(engine, "steps")) == (6401, 101)
    assert (await long).texts == [right_text(LONG["prompt"], 1)]


async def test_an_aborted_prefill_stops_and_keeps_its_blocks(rig, tmp_path):
    engine = await prefiller(rig, request_log=str(log := tmp_path / "requests.jsonl"))
    long = engine.client.posting(LONG)
    await until(lambda: stat(engine, "prompt_tokens_computed"))
    long.cancel()
    await until(lambda: stat(engine, "aborted"))
    again = await engine.client.post(LONG)
    first, second = logged(log)
    assert 0 < first["computed_tokens"] == again.cached_tokens == second["cached_tokens"] < 6400
    assert stat(engine, "prompt_tokens_computed") == 6400
    assert (first["made"], second["made"]) == ([0], [1])
    assert again.texts == [right_text(LONG["prompt"], 1)]


def test_a_long_prompt_has_the_tokens_and_the_context_of_its_parts():
    parts = [f"  {words(7, str(n))}<think>\n<think>" + "x" * (n % 300) for n in range(1, 1000)]
    tokens = language.tokenize("".join(parts))
    assert tokens == [token for part in parts for token in language.tokenize(part)]
    assert language.context_of(tokens, 3) == language.absorb(tokens, 3)
