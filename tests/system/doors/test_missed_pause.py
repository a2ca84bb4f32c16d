"""A door that is cut off or frozen gives no wrong answer when the others change the weights."""

import asyncio

from engine_sim.faults import Fault
from pd_proxy.kv.continuity import PAUSE_LASTS
from pd_proxy.request import reserving
from tests.support.clock import advance
from tests.support.cluster import stat
from tests.support.doors import Wire, frozen_process
from tests.support.replies import question, right_text, words
from tests.support.rig import COMPLETIONS, PATIENT
from tests.support.waiting import settled, until
from tests.system.doors.test_salts import doors_up, engines, load_weights
from tests.system.fleet.parts import all_up, split, until_held
from tests.system.tenants.parts import PREEMPT, send, suspensions, until_queued, until_tokens

TEXT = words(600)


class Deployment:
    """A prefiller and a decoder with a model of their own."""

    @classmethod
    async def start(cls, rig, connector, is_behind_node):
        self = cls()
        self.name = f"{connector}-{'node' if is_behind_node else 'direct'}"
        self.prefiller, self.decoder, _ = await engines(rig, connector, 0.02, model=self.name)
        decode = self.decoder.spec
        if is_behind_node:
            await all_up(node := await rig.dp(f"--rank={decode}"))
            decode = node.address
        members = f'prefill: ["{self.prefiller.spec}"], decode: ["{decode}"]'
        self.line = f"  {self.name}: {{connector: {connector}, {members}}}"
        return self

    def ask(self, door, text=TEXT, stream=False):
        return door.posting(question(COMPLETIONS, text, 9, stream, self.name), timeout=PATIENT)

    async def half_a_stream(self, door):
        """The head comes with the first output."""
        body = question(COMPLETIONS, "a", 5000, True, self.name)
        return await door.http.post(door.url + COMPLETIONS, json=body, timeout=PATIENT)

    async def answer(self, door):
        async def answered():
            return (answer := await self.ask(door)).status == 200 and answer

        return (await until(answered, 20)).texts


async def test_the_weights_change_without_two_doors(store, rig, processes, tmp_path):
    kinds = [(one, is_node) for one in ("nixl", "offloading-p2p") for is_node in (False, True)]
    deployments = [await Deployment.start(rig, *kind) for kind in kinds]
    lines = "outage-grace: 60", "deployments:", *(one.line for one in deployments)
    (path := tmp_path / "fleet.yaml").write_text("\n".join(lines))
    flags = "--config", path, "--probe-interval", 2
    async with Wire(store) as wire:
        frozen, (near, far) = await asyncio.gather(
            processes.pd(*flags, *store.flags),
            doors_up(rig, (*flags, *store.flags), (*flags, *wire.flags)),
        )
        await all_up(frozen)
        for door in (far, frozen):
            for one in deployments:
                assert await one.answer(door) == [right_text(TEXT, 9)]
        streams = [await one.half_a_stream(door) for door in (far, frozen) for one in deployments]
        # These prefills end while their door is frozen, so it wakes with KV of the old weights.
        for one in deployments:
            one.prefiller.routes.faults.add(Fault("delay", seconds=2))
        prefilled = [one.ask(frozen) for one in deployments]
        await until(lambda: all(stat([one.prefiller for one in deployments], "open")))
        wire.cut()
        with frozen_process(frozen.process):
            assert (await near.post(b"", "/pause?mode=abort", timeout=PATIENT)).status == 200
            held = [one.ask(far) for one in deployments]
            await until_held(far, len(held))
            for one in deployments:
                await load_weights(1, one.prefiller, one.decoder)
            assert (await near.post(b"", "/resume", timeout=PATIENT)).status == 200
        for posting in (*prefilled, *held):
            assert (await posting).texts == [right_text(TEXT, 9, 1)]
        for stream in streams:
            assert b'{"error":' in await stream.read()
        for door in (far, frozen, near):
            for one in deployments:
                assert await one.answer(door) == [right_text(TEXT, 9, 1)]
        await far.stop()
    await near.stop()  # the frozen door has counted the stranded KV


async def test_streams_are_resumed_however_long_the_store_is_down(store, rig):
    _, decoder, flags = await engines(rig, "nixl")
    spare = await rig.sim("decode", start=False)
    ranks = (f"--rank={one.address}" for one in (decoder, spare))
    await (node := await rig.dp("--independent", *ranks)).until_serving()
    flags = *flags[:-1], node.address, *store.flags, "--probe-interval", 60
    door, _ = await doors_up(rig, flags, flags)
    decoder.routes.faults.add(Fault("hang", after_tokens=3))
    posting = door.posting(question(COMPLETIONS, "a", 9, stream=True), timeout=PATIENT)
    await until(lambda: stat([decoder], "tokens")[0] >= 3)
    store.stop()
    await advance(3 * PAUSE_LASTS)
    assert (await door.post(question(COMPLETIONS, "b"))).texts == [right_text("b", 6)]
    await spare.start()
    await decoder.stop()
    assert (await posting).texts == [right_text("a", 9)]


async def test_a_split_request_begins_anew_if_it_finds_the_engines_paused(store, rig, fleet):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    door = await fleet(split(prefiller, decoder) | PREEMPT | {"outage-grace": 0.1}, *store.flags)
    assert (await send(door, "chat")).status == 200
    store.stop()
    decoder.routes.faults.add(Fault("delay", after_tokens=1, seconds=2))
    made, whole = stat([decoder], "tokens")[0], send(door, "batch", n=3)
    await until_tokens([decoder], made + 1)
    await prefiller.client.post(b"", "/pause")
    await until_held(door, 1)
    await prefiller.client.post(b"", "/resume")
    assert (await whole).texts == [right_text("a", 4)] * 3


async def test_no_stream_is_suspended_while_a_pause_is_yet_to_be_heard_of(store, rig, fleet):
    both = prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    door = await fleet(split(prefiller, decoder) | PREEMPT | {"outage-grace": 60}, *store.flags)
    assert (await send(door, "chat")).status == 200
    store.stop()
    for engine in both:
        await engine.client.post(b"", "/pause")
    await door.until_status(lambda s: all("paused" in one["reason"] for one in s["members"]))
    await advance(PAUSE_LASTS)
    decoder.routes.faults.add(Fault("hang", after_tokens=20))
    made, batch = stat([decoder], "tokens")[0], send(door, "batch", "a", 60, True)
    await until_held(door, 1)
    for engine in both:
        await engine.client.post(b"", "/resume")
    await until_tokens([decoder], made + 20)
    chat = send(door, "chat")
    await until_queued(door, decoder=1)
    assert await settled(lambda: suspensions(door)) == 0
    await store.start()
    assert (await chat).status == 200
    assert (await batch).texts == [right_text("a", 60)]
    assert await suspensions(door) == 1


async def test_a_request_that_was_waiting_for_a_slot_is_held_too(store, rig, fleet, monkeypatch):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    door = await fleet(split(prefiller, decoder) | PREEMPT | {"outage-grace": 0.1}, *store.flags)
    assert (await send(door, "chat")).status == 200
    is_waiting, is_refused, is_granted = asyncio.Event(), asyncio.Event(), reserving._is_granted

    async def refuse_later(reservation, *_):
        monkeypatch.setattr(reserving, "_is_granted", is_granted)
        is_waiting.set()
        await is_refused.wait()
        reservation.release()

    monkeypatch.setattr(reserving, "_is_granted", refuse_later)
    waiting = send(door, "chat")
    await until(is_waiting.is_set)
    store.stop()
    await door.until_status(lambda status: not status["store"]["reachable"])
    await decoder.client.post(b"", "/pause")
    await door.until_status(lambda s: any("paused" in one["reason"] for one in s["members"]))
    is_refused.set()
    await until_held(door, 1)
    await decoder.client.post(b"", "/resume")
    assert (await waiting).texts == [right_text("a", 4)]
