"""Front doors route by what any of them has sent."""

import asyncio
import itertools
import json

import pytest

from pd_proxy.scheduling.hashing import hashed_demand
from proxy_core.api import COMPLETIONS
from proxy_core.api.prompt import Prompt
from proxy_core.http.body import RequestBody
from tests.support.cluster import stat
from tests.support.doors import Wire, start_doors
from tests.support.mock_engine import decoded, prefilled
from tests.support.rig import CHAT
from tests.system.fleet.parts import all_up, plain
from tests.system.tenants.parts import key, tenants


def text(topic, turn=0):
    return f"{topic} is the topic. " * (300 + 100 * turn)


async def heard(doors):
    """A door's status waits for an answer from each other door, which comes after its events."""
    for door in doors * 2:
        await door.status()


async def receiver(engines, asking):
    """Return the number of the mock that gets the request."""
    before = [len(one.requests) for one in engines]
    assert (await asking).status == 200
    return [len(one.requests) - n for one, n in zip(engines, before, strict=True)].index(1)


class Prefix:
    """Four prefillers, for front doors with that policy."""

    async def set_up(self, rig):
        self.rig, self.prefillers = rig, [await rig.mock(prefilled) for _ in range(4)]
        self.flags = [f"--prefill={one.address}" for one in self.prefillers]
        self.flags += "--prefill-policy", "prefix", "--decode", (await rig.mock(decoded)).address
        return self

    async def doors(self, *flags_of_each):
        doors = await start_doors(self.rig, *([*self.flags, *one] for one in flags_of_each))
        await asyncio.gather(*map(all_up, doors))
        return doors

    async def homes(self, door, topics, turn=0, **options):
        return [
            await receiver(self.prefillers, door.post({"prompt": text(one, turn)}, **options))
            for one in topics
        ]


@pytest.fixture
async def prefix(rig):
    return await Prefix().set_up(rig)


async def test_conversations_stay_on_their_prefillers_through_any_door(store, prefix):
    doors = await prefix.doors(store.flags, store.flags)
    homes = []
    for topic, door in zip(range(12), itertools.cycle(doors)):
        homes += await prefix.homes(door, [topic])
        await heard(doors)
    # Each door knows what work the other has given out.
    assert max(map(homes.count, range(4))) <= 4
    for turn, door in zip(range(1, 4), itertools.cycle(doors)):
        assert await prefix.homes(door, range(11, -1, -1), turn) == homes[::-1]


async def test_a_door_that_replaces_all_others_routes_as_they_did(store, prefix):
    [old] = await prefix.doors(store.flags)
    homes = await prefix.homes(old, range(12))
    [new] = await prefix.doors(store.flags)
    await heard([old, new])
    await old.stop()
    assert await prefix.homes(new, range(11, -1, -1), 1) == homes[::-1]


async def test_what_a_door_has_missed_is_mended_at_the_next_turn(store, prefix):
    async with Wire(store) as wire:
        doors = first, second = await prefix.doors(store.flags, wire.flags)
        await heard(doors)
        wire.cut()
        await second.until_status(lambda status: not status["store"]["reachable"])
        homes = await prefix.homes(first, range(8))
        wire.mend()
        for door in doors:
            await door.until_status(lambda status: status["store"]["reachable"])
        await heard(doors)
        assert await prefix.homes(first, range(8), 1) == homes
        await heard(doors * 2)
        assert await prefix.homes(second, range(7, -1, -1), 2) == homes[::-1]
        await second.stop()


async def test_an_event_from_before_a_restart_is_not_believed(store, prefix):
    async with Wire(store) as wire:
        doors = first, second = await prefix.doors(wire.flags, store.flags)
        [home] = await prefix.homes(first, ["a"])
        await heard(doors)
        wire.cut()
        await prefix.homes(first, ["a"], 1)
        # The status would wait for the other door.
        for health in (503, 200):
            for engine in prefix.prefillers:
                engine.health = health
            await second.until_serving(health == 200)
        wire.mend()
        await all_up(second)
        await heard(doors)
        assert await prefix.homes(second, ["a"], 2) != [home]
        await first.stop()


async def test_tenants_stay_apart_and_the_store_sees_no_hash(store, prefix, tmp_path):
    (config := tmp_path / "config").write_text(json.dumps(tenants(one={}, two={})))
    doors = first, second = await prefix.doors(*[(*store.flags, "--config", config)] * 2)
    with store.client.pubsub(ignore_subscribe_messages=True) as subscription:
        subscription.psubscribe("*")
        subscription.get_message(timeout=5)
        [home] = await prefix.homes(first, ["a"], headers=key("one"))
        await heard(doors)
        published = b"".join(one["data"] for one in iter(subscription.get_message, None))
    assert await prefix.homes(second, ["a"], 1, headers=key("two")) != [home]
    assert await prefix.homes(second, ["a"], 1, headers=key("one")) == [home]

    sent = RequestBody.parse(json.dumps(prefix.prefillers[home].requests[0].json).encode())
    hashes = hashed_demand(Prompt(COMPLETIONS, sent), 1).hashes
    assert b"caches" in published
    assert not any(h.to_bytes(8, way) in published for h in hashes for way in ("big", "little"))


@pytest.mark.parametrize("flags", [("--decode-policy", "auto"), ("--max-local-prefill", 1500)])
async def test_a_decoders_cache_is_known_through_dp_proxies(rig, store, flags):
    prefiller, rank = await rig.mock(prefilled), await rig.mock(decoded)
    flags = *store.flags, "--prefill", prefiller.address, *flags
    doors = first, second = await start_doors(rig, flags, flags)
    await rig.dp("--rank", rank.address, "--pd-proxy", second.register, *store.flags[2:], pd=first)
    await asyncio.gather(*(all_up(door, 2) for door in doors))
    # No prefiller is skipped until one hand-off has worked.
    await second.post({"prompt": "x" * 9000})
    await first.post({"prompt": "a" * 90_000})
    await heard(doors)
    assert len(prefiller.requests) == 2
    assert (await second.post({"prompt": "a" * 90_010})).status == 200
    assert len(prefiller.requests) == 2


async def test_a_conversation_stays_in_its_deployment_through_any_door(rig, store, tmp_path):
    engines = [await rig.sim("decode") for _ in range(2)]
    deployments = {name: plain(one, weight=1) for name, one in zip("ab", engines, strict=True)}
    (config := tmp_path / "config").write_text(json.dumps({"deployments": deployments}))

    async def new_door():
        await all_up(door := await rig.pd(*store.flags, "--config", config))
        return door

    async def homes(door, topics, turn):
        served_by_second = []
        for topic in topics:
            before, message = stat(engines, "requests")[1], {"role": "user", "content": str(topic)}
            answer = await door.post({"messages": [message] * turn, "max_tokens": 1}, CHAT)
            assert answer.status == 200
            served_by_second.append(stat(engines, "requests")[1] - before)
        return served_by_second

    first = await new_door()
    before_its_start = await homes(first, range(12), 1)
    await heard([first, second := await new_door()])
    after_its_start = await homes(first, range(12, 24), 1)
    await heard([first, second])
    assert set(before_its_start) == {0, 1}
    assert await homes(second, range(24), 2) == before_its_start + after_its_start
