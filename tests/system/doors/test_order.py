"""Priority, pre-emption and shares hold between front doors. Each tenant's key is its name."""

import asyncio
import json
from collections import Counter

import pytest

from engine_sim.faults import Fault
from pd_proxy.shared_state import parts
from registry import clock
from tests.support.cluster import stat
from tests.support.doors import Wire, start_doors
from tests.support.mock_engine import decoded
from tests.support.replies import right_text, without_comments, words
from tests.support.waiting import cancel, until
from tests.system.fleet.parts import all_up, plain, split
from tests.system.tenants.parts import CHAT_AND_BATCH, LOW, send, tenants

PREEMPT = {"preempt": True} | CHAT_AND_BATCH
FOR_EVER = 100_000


@pytest.fixture
def doors(store, rig, tmp_path, monkeypatch):
    """Each door has its `state`, by which a test knows what it has heard."""
    by_port = {}

    def share(shared, fleet, tenants):
        by_port[shared.settings.port] = shared.doors, fleet
        parts.share(shared, fleet, tenants)

    monkeypatch.setattr("pd_proxy.app.share", share)

    async def start(count, config, flags_of_last=None):
        (path := tmp_path / "lockstep.yaml").write_text(json.dumps(config))
        flags = [store.flags] * (count - 1) + [flags_of_last or store.flags]
        started = await start_doors(rig, *(("--config", path, *one) for one in flags))
        for door in started:
            await all_up(door)
            its_doors, fleet = by_port[door.port]
            door.state = fleet.states["default"]
            await until(lambda its_doors=its_doors: len(its_doors.others) == count - 1)
        return started

    return start


@pytest.fixture
async def wire(store):
    async with Wire(store) as wire:
        yield wire


def decoders(door):
    return door.state.summed.decoders.pool.eligible()


def decode_ranks(door):
    return door.state.summed.decoders.pool.eligible_ranks()


async def until_all_see(doors, sequences):
    for door in doors:
        await until(lambda door=door: sum(one.sequences for one in decode_ranks(door)) == sequences)


async def until_heard_to_wait(door):
    await until(lambda: heard_waiting(door))


def heard_waiting(door):
    return (queue := door.state.summed.decoders).backlog("") > len(queue)


@pytest.mark.parametrize("case", ["slots", "learnt seats", "inside the engine"])
async def test_a_stream_of_two_batch_doors_gives_way_to_a_chat_at_a_third(doors, rig, case):
    limit = {"max-per-rank": 4} if case == "slots" else {}
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode", max_num_seqs=4)
    a, *others = every = await doors(3, split(prefiller, decoder) | PREEMPT | limit)
    await until(lambda: all(decode_ranks(door)[0].has_gauges for door in every))
    for door in [] if limit else every:
        door.state.local.seat_watch.restore(4)
        await until(lambda door=door: decode_ranks(door)[0].seats.has_been_full)
    decoder.routes.faults.add(Fault("hang", after_tokens=2, times=4))
    batch = [send(door, "batch", f"b{n}", 8, True) for n in range(2) for door in others]
    await until(lambda: sum(len(door.state.local.preemptor.streams()) for door in others) == 4)
    await until_all_see(every, 4)
    await until(lambda: a.state.local.preemptor.can_make_room(decoders(a), 0, clock.now()))
    if case == "inside the engine":  # as when it has not yet heard any offer
        a.state.local.preemptor.can_make_room = lambda *_: False
    assert (await send(a, "chat", "c", stream=True)).texts == [right_text("c", 4)]
    done, hanging = await asyncio.wait(batch, return_when=asyncio.FIRST_COMPLETED)
    for one in done:
        assert without_comments(one.result()).texts == [right_text(f"b{batch.index(one) // 2}", 8)]
    suspensions = sum(door.state.local.preemptor.suspensions for door in every)
    await cancel(hanging)
    # While one seat more is being tried, the stream may be back in the engine before the chat.
    assert suspensions in ([1] if limit else [1, 2])


@pytest.mark.parametrize("preempt", [True, False])
async def test_a_freed_slot_goes_to_the_chat_and_not_to_the_queue_beside_it(doors, rig, preempt):
    engine = await rig.mock()
    a, b = await doors(2, plain(engine) | CHAT_AND_BATCH | {"max-per-rank": 1, "preempt": preempt})
    batch = [send(b, "batch", "batch") for _ in range(3)]
    running = await engine.next_request()
    await until_all_see([a], 1)
    chat = send(a, "chat", "chat")
    if not preempt:
        await until_heard_to_wait(b)
        decoded(running)
    for prompt in ["chat"] + ["batch"] * (2 + preempt):
        leg = await engine.next_request()
        assert leg.json["prompt"] == prompt
        decoded(leg)
    assert {one.status for one in await asyncio.gather(chat, *batch)} == {200}


async def test_a_chat_gets_past_what_another_door_has_waiting_in_the_engine(doors, rig):
    engine = await rig.sim("decode", max_num_seqs=4)
    a, b = await doors(2, plain(engine) | PREEMPT)
    batch = [send(b, "batch", f"a{n}", FOR_EVER, True) for n in range(24)]
    await until(lambda: engine.routes.snapshot()["waiting"] > 4)
    assert (await send(a, "chat", "b", stream=True)).texts == [right_text("b", 4)]
    await cancel(batch)


async def test_a_slot_that_is_kept_only_to_wait_for_a_prefiller_goes_to_a_chat(doors, rig):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    limits = {"max-per-rank": 2, "max-per-prefiller": 1}
    a, b = await doors(2, split(prefiller, decoder) | CHAT_AND_BATCH | limits)
    assert (await send(a, "chat")).status == 200
    await until_all_see([b], 0)
    prefiller.routes.faults.add(Fault("delay", seconds=2))
    batch = [send(b, "batch", words(2000)) for _ in range(2)]
    await until_all_see([a], 2)
    await until(lambda: a.state.summed.prompts_on_prefillers)
    assert (await send(a, "chat", "b")).texts == [right_text("b", 4)]
    assert stat([decoder], "requests") == [2]
    assert {one.status for one in await asyncio.gather(*batch)} == {200}


async def test_a_short_prompt_goes_round_another_doors_long_one(doors, rig):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    a, b = await doors(2, split(prefiller, decoder) | CHAT_AND_BATCH)
    assert (await send(a, "chat")).status == 200
    prefiller.routes.faults.add(Fault("hang"))
    batch = send(b, "batch", words(20_000))
    await until(
        lambda: a.state.summed.prompts_on_prefillers and prefiller.routes.snapshot()["open"]
    )
    assert (await send(a, "chat", "b")).texts == [right_text("b", 4)]
    assert stat([prefiller], "requests") == [2]
    await cancel([batch])


async def test_a_tenant_at_two_doors_gets_no_more_than_one_at_a_third(doors, rig):
    engine = await rig.mock()
    a, *others = await doors(3, plain(engine) | tenants(one=LOW, two=LOW) | {"max-per-rank": 1})
    requests = [send(door, "two", "two") for door in others for _ in range(8)]
    requests += [send(a, "one", "one") for _ in range(8)]
    await until(lambda: sum(len(d.state.summed.decoders) for d in (a, *others)) == 23)
    turns = []
    for _ in requests:
        turns.append((leg := await engine.next_request()).json["prompt"])
        decoded(leg)
    assert 6 <= Counter(turns[:14])["one"] <= 8
    assert {one.status for one in await asyncio.gather(*requests)} == {200}


async def test_a_chat_at_a_door_that_is_cut_off_soon_holds_no_one_back(wire, doors, rig):
    engine = await rig.mock()
    b, a = await doors(2, plain(engine) | CHAT_AND_BATCH | {"max-per-rank": 1}, wire.flags)
    batch = [send(b, "batch", "batch") for _ in range(2)]
    running = await engine.next_request()
    await until_all_see([a], 1)
    chat = send(a, "chat", "chat")
    await until_heard_to_wait(b)
    wire.cut()
    await until(lambda: not heard_waiting(b))
    decoded(running)
    leg = await engine.next_request()
    assert leg.json["prompt"] == "batch"
    wire.mend()
    decoded(leg)
    decoded(await engine.next_request())
    assert {one.status for one in await asyncio.gather(chat, *batch)} == {200}
