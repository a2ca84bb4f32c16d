"""Any door finds what the others have had cached, and none finds what may be wrong."""

import asyncio

import pytest

from engine_sim.faults import Fault
from engine_sim.kv.ledger import Store
from engine_sim.scheduler import Collective
from tests.support.cluster import stat
from tests.support.doors import frozen_process, start_doors
from tests.support.mock_engine import KV_PARAMS, decoded
from tests.support.replies import question, right_text, words
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.answers.test_weights import channel_of
from tests.system.fleet.parts import all_up, findings

TEXT = words(600)
QUESTION = question(COMPLETIONS, TEXT)


async def engines(rig, connector, step_time=0.001, **config):
    """Return a prefiller and a decoder, and the flags that name them."""
    prefiller = await rig.sim("prefill", connector=connector, **config)
    decoder = await rig.sim(
        "decode",
        Collective(1, step_time),
        connector=connector,
        kv_sources=(prefiller.address,),
        **config,
    )
    members = "--prefill", prefiller.spec, "--decode", decoder.spec
    return prefiller, decoder, ("--connector", connector, *members)


async def doors_up(rig, *flags_of_each):
    doors = await start_doors(rig, *flags_of_each)
    for door in doors:
        await all_up(door)
    return doors


async def lacks_the_store(door):
    """Such a door refuses an operator's change."""
    return (await door.post(b"", "/resume")).status == 503


async def load_weights(version, *sims):
    for sim in sims:
        assert (await sim.client.post({"version": version}, "/sim/weights")).status == 204


@pytest.mark.parametrize("connector", ["nixl", "offloading"])
async def test_one_salt_lasts_through_a_roll_and_an_outage_but_not_a_stop(store, rig, connector):
    prefiller = await rig.mock(lambda request: request.reply({"kv_transfer_params": KV_PARAMS}))
    decoder = await rig.mock(decoded)
    flags = *store.flags, "--connector", connector
    flags += "--prefill", prefiller.address, "--decode", decoder.address

    async def salts(*doors):
        for door in doors:
            assert (await door.post()).texts == ["decoded"]
        return {one.json["cache_salt"] for one in decoder.requests[-len(doors) :]}

    async def have(salt, *doors):
        return await salts(*doors) == {salt}

    [a] = await doors_up(rig, flags)
    [salt] = await salts(a)
    [b] = await doors_up(rig, flags)
    await until(lambda: have(salt, a, b))
    assert salt.encode() not in b"".join(store.contents().values())
    await a.stop()
    store.stop()
    # A decoder's secret needs the others' word, and the weights' salt does not.
    await until(lambda: lacks_the_store(b))
    assert await have(salt, b) == (connector != "nixl")
    await store.start()
    await until(lambda: have(salt, b))
    await b.stop()
    assert not await have(salt, *await doors_up(rig, flags))


async def test_no_door_finds_what_a_frozen_one_has_let_a_decoder_read_late(store, rig, processes):
    prefiller, decoder, flags = await engines(rig, "nixl", kv_lease=3)
    flags += *store.flags, "--kv-lease", 3
    frozen, [other] = await asyncio.gather(processes.pd(*flags), doors_up(rig, flags))
    await all_up(frozen)

    async def share_the_cache():
        body = question(COMPLETIONS, words(64, str(stat([decoder], "requests"))))
        await other.post(body)
        [before] = stat([decoder], "prompt_tokens_moved")
        await frozen.post(body)
        return stat([decoder], "prompt_tokens_moved")[0] - before < 32

    await until(share_the_cache)
    decoder.routes.faults.add(Fault("late_read"))
    posting = frozen.posting(QUESTION)
    await until(lambda: stat([decoder], "open") == [1])
    with frozen_process(frozen.process):
        await until(
            lambda: stat([prefiller], "kv_invalid_reads") + stat([decoder], "open") == [1, 0]
        )
        assert (await other.post(QUESTION)).texts == [right_text(TEXT, 6)]
    assert (await posting).texts == [right_text(TEXT, 6)]
    assert (await other.post(QUESTION)).texts == [right_text(TEXT, 6)]
    await other.stop()  # the other door has counted the stranded KV


async def test_another_doors_abort_and_local_prefills_raise_no_alarm(store, rig):
    prefiller, decoder, flags = await engines(rig, "nixl")
    flags += store.flags
    ours, other = await doors_up(rig, flags, (*flags, "--max-local-prefill", 100))
    await ours.post(QUESTION)
    # The decoder has these hand-offs cached, so it only computes, and mostly for the other door.
    for number in range(4):
        await ours.post(QUESTION)
        await other.post(question(COMPLETIONS, words(90, f"{number}-")))
    assert (await other.status())["local_prefills"]["short_prompt"]

    aborted = other.posting(question(COMPLETIONS, TEXT, 100_000))
    await until(lambda: stat([decoder], "running") == [1])
    decoder.routes.faults.add(Fault("delay", seconds=2.5))
    slow = ours.posting(question(COMPLETIONS, TEXT, stream=True))
    await until(lambda: stat([decoder], "open") == [2])
    aborted.cancel()
    await until(lambda: stat([decoder], "open") == [1])
    await other.post(QUESTION)  # the prefiller counts at its next step
    assert b"after_expiry_total" in (await prefiller.client.get("/metrics")).body
    assert (await slow).texts == [right_text(TEXT, 6)]
    status = await ours.status()
    assert (status["recovery"]["retries"], findings(status, "kv_not_pulled")) == (0, [])


async def test_doors_agree_when_a_store_that_ignores_salts_has_been_emptied(store, rig):
    prefiller, decoder, flags = await engines(rig, "shared-storage")
    a, b = await doors_up(rig, *[(*flags, *store.flags)] * 2)
    assert (await a.post(QUESTION)).texts == [right_text(TEXT, 6)]
    await until(
        lambda: min(stat([prefiller, decoder], "probes")) and b"tracer" in everything(store)
    )
    assert (await a.post(path="/pause")).status == 200
    await load_weights(1, prefiller, decoder)
    assert (await a.post(path="/resume")).status == 200
    # This door has never used the store.
    assert "empty it" in (await b.post(QUESTION)).error
    await until(lambda: everything(store).count(b"is_written") == 0)
    channel_of(prefiller).store = Store()
    for door in (a, b):
        await until(lambda door=door: is_right(door, 1))


def everything(store):
    return b"".join(store.contents().values())


async def is_right(door, version):
    answer = await door.post(QUESTION)
    assert answer.status == 503 or answer.texts == [right_text(TEXT, 6, version)]
    return answer.status == 200
