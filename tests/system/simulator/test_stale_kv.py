"""KV that is read after its lease, or after the weights have changed."""

import pytest

from engine_sim.faults import Fault
from lockstep_cli.local_cluster import free_port
from tests.support.replies import right_text, words
from tests.support.waiting import until
from tests.system.simulator.test_untidy import gauge, stat

pytestmark = pytest.mark.usefixtures("skipping_clock")

TEXT = words(40)
BODY = {"prompt": TEXT, "max_tokens": 8}
EXPIRED, LATE = "nixl_num_kv_expired_reqs_total", "nixl_num_notifications_after_expiry_total"


async def read_late(rig, version):
    config = {"version": version, "kv_lease": 0.3}
    prefiller, decoder = [await rig.sim(role, **config) for role in ("prefill", "decode")]
    leg = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    reply = await prefiller.client.post(BODY | leg, headers={"x-sim-tag": "mine"})
    decoder.routes.faults.add(Fault("late_read"))
    params = reply.json["kv_transfer_params"]
    answer = await decoder.client.post(BODY | {"kv_transfer_params": params})
    return prefiller, decoder, params, answer


async def test_a_late_read_poisons_the_cache_under_its_own_salt(rig):
    _, decoder, _, answer = await read_late(rig, "0.32")
    right = [right_text(TEXT, 8)]
    assert answer.texts != right
    assert (await decoder.client.post(BODY)).texts != right
    assert (await decoder.client.post(BODY | {"cache_salt": "new"})).texts == right


async def test_an_idle_prefiller_counts_a_late_read_only_at_its_next_step(rig):
    prefiller, *_ = await read_late(rig, "0.32")
    assert [await gauge(prefiller, name) for name in (EXPIRED, LATE)] == [1, 0]
    await prefiller.client.post()
    assert await gauge(prefiller, LATE) == 1
    assert (await prefiller.client.get("/sim/stats")).json["kv_expired_by_tag"] == {"mine": 1}


async def test_a_newer_decoder_refuses_a_late_read(rig):
    _, decoder, params, answer = await read_late(rig, "0.35")
    assert (params["remote_lease_extension"], answer.status) == (pytest.approx(0.2), 500)
    assert (await decoder.client.post(BODY)).texts == [right_text(TEXT, 8)]


@pytest.mark.parametrize(("connector", "salted"), [("lmcache", 1), ("shared-storage", 0)])
async def test_a_store_keeps_the_kv_of_the_old_weights(rig, connector, salted):
    nobody = f"http://127.0.0.1:{free_port()}"
    prefiller = await rig.sim("prefill", connector=connector, telemetry_url=nobody)
    decoder = await rig.sim("decode", connector=connector, kv_sources=(prefiller.address,))

    async def is_stored():
        await decoder.client.post(BODY)
        return stat(decoder, "prompt_tokens_pulled")

    await prefiller.client.post(BODY)
    await until(is_stored)
    for engine in (prefiller, decoder):
        await engine.client.post(path="/pause")
        await engine.client.post({"version": 1}, "/sim/weights")
        await engine.client.post(path="/resume")
    assert (await decoder.client.post(BODY)).texts == [right_text(TEXT, 8)]
    answer = await decoder.client.post(BODY | {"cache_salt": "new"})
    assert answer.texts == [right_text(TEXT, 8, weights_version=salted)]


async def test_new_weights_spoil_a_prefix_cache_that_was_not_cleared(rig):
    engine = await rig.sim("decode", connector="none")
    await engine.client.post(BODY)
    await engine.client.post({"version": 1}, "/sim/weights")
    assert (await engine.client.post(BODY)).texts != [right_text(TEXT, 8, 1)]
    assert (await engine.client.post(BODY | {"cache_salt": "a"})).texts == [right_text(TEXT, 8, 1)]
