"""The store of a chaos run, with each door's way to it, its faults, and what it must not hold."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass

from lockstep_cli.local_cluster import free_port
from tests.chaos.limits import LIMITED
from tests.chaos.network import Relay
from tests.support.doors import CLUSTER_KEY
from tests.support.waiting import until

STORE = "store"
# This outlasts the time after which a silent door is given up.
_OUTAGE_SECONDS = 9
_NOTICE_SECONDS = 4
_LAST_ANSWERS_SECONDS = 0.3
# Each way. With the last, a door takes the store for lost.
_DELAYS = 0.05, 0.4, 1.5
# Every key of a run begins with the first of these, and every prompt has the second.
_SECRETS = b"key-of-", b"w0 w1 w2", CLUSTER_KEY.encode()
_BYTES_PER_WORKER = 2**16
# An admin change that changes nothing, since this deployment is never paused.
_HARMLESS = f"/resume?deployment={LIMITED}"


@dataclass
class Absence:
    """A time in which one door lacked the store while the others had it, by the wall clock."""

    door: str
    start: float
    # All that it had said came back to it, so it and the others agree on what its last share is.
    is_clean: bool = True
    mended: float = math.inf  # when its way to the store worked again
    end: float = math.inf  # when all doors said that they were in touch


class Store:
    """Each door reaches the server through a relay of its own."""

    def __init__(self, server):
        self.server = server
        self.absences = []
        self.leaks = set()
        self.size = 0  # when it was last measured
        self._relays = {}

    def flags_for(self, name):
        relay = self._relays[name] = Relay(self.server.port, free_port(), self.look_for_secrets)
        return "--shared-state", f"valkey://{relay.address}", "--cluster-key", CLUSTER_KEY

    async def __aenter__(self):
        for relay in self._relays.values():
            await relay.listen()
        return self

    async def __aexit__(self, *_):
        for relay in self._relays.values():
            relay.close()

    def look_for_secrets(self, data):
        self.leaks.update(f"the store was sent {one!r}" for one in _SECRETS if one in data)

    async def excess(self, workers, seconds=10):
        """List what the store holds beyond one small record for each live worker."""

        def is_bounded():
            nonlocal keys, records, size
            contents, client = self.server.contents(), self.server.client
            keys, size = len(contents), sum(len(value or b"") for value in contents.values())
            records = sum(client.hlen(key) for key in contents if client.type(key) == b"hash")
            return records == workers and keys <= workers + 1 and size < workers * _BYTES_PER_WORKER

        keys = records = size = 0
        try:
            await until(is_bounded, seconds, longest_delay=0.2)
        except AssertionError:
            return [f"the store has {keys} keys, {records} records and {size} bytes"]
        finally:
            self.size = size
        return []

    async def harm(self, doors, rng, kind):
        """Harm the store for all doors alike."""
        match kind:
            case "empty":
                self.server.empty()
            case "restart":
                await self.restart(rng.choice([0, _OUTAGE_SECONDS]))
            case "slow":
                with self._slow(self._relays.values(), rng.choice(_DELAYS)):
                    await asyncio.sleep(_OUTAGE_SECONDS)
            case "freeze" | "cut off":
                with self.server.frozen() if kind == "freeze" else self._cut(self._relays.values()):
                    await _outage(_refuses_changes(rng.choice(doors)))
        await until_in_touch(doors)

    async def harm_one(self, fleet, door, rng, kind):
        async def is_named():
            [answer] = await fleet.operator.call(_HARMLESS, but=door)
            assert door.is_among(answer["unreached"]), f"{door.part.name} is not named: {answer}"

        # Otherwise it is being restarted, and the others may have heard its goodbye and no more.
        is_known = door.life.is_listed
        if kind == "cut off":
            async with self.without(door, fleet.doors):
                await _outage(_refuses_changes(door), *([is_named()] if is_known else []))
        else:
            async with self.without(door, fleet.doors, rng.choice(_DELAYS)):
                await asyncio.sleep(_OUTAGE_SECONDS)

    async def restart(self, after=0):
        self.server.stop()
        await asyncio.sleep(after)
        await self.server.start()

    @contextlib.asynccontextmanager
    async def without(self, door, doors, delay=None):
        """Cut one door off, or delay its way. Afterwards wait until it is back in touch."""
        relay, absence = (
            self._relays[door.part.name],
            Absence(door.part.name, time.time(), not delay),
        )
        if delay in (None, _DELAYS[-1]):
            self.absences.append(absence)
        if absence.is_clean:
            relay.hold_requests(True)
            await asyncio.sleep(_LAST_ANSWERS_SECONDS)
        with self._slow([relay], delay) if delay else self._cut([relay]):
            yield
        relay.hold_requests(False)
        absence.mended = time.time()
        await until_in_touch(doors)
        absence.end = time.time()

    @contextlib.contextmanager
    def _cut(self, relays):
        for relay in relays:
            relay.set_cut(True)
        yield
        for relay in relays:
            relay.set_cut(False)

    @contextlib.contextmanager
    def _slow(self, relays, delay):
        for relay in relays:
            relay.delay = delay
        yield
        for relay in relays:
            relay.delay = 0


async def _outage(*checks):
    """Wait an outage out, and run the checks in it. One that a frozen door delays is dropped."""
    await asyncio.sleep(_NOTICE_SECONDS)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_OUTAGE_SECONDS - _NOTICE_SECONDS):
            await asyncio.gather(*checks)
            await asyncio.Future()


async def _refuses_changes(door):
    answer = await door.ask("POST", _HARMLESS)
    assert (answer.status, b"store" in answer.body or b"shared" in answer.body) == (503, True), (
        answer
    )
    findings = (await door.status())["findings"]
    assert STORE in [one["kind"] for one in findings], findings


async def until_in_touch(doors):
    """Wait until each door has the store, and hears every worker of the others."""

    async def are_in_touch():
        for door in doors:
            seen[:] = door.life.name, (status := await door.status())["store"], status["doors"]
            heard = [one for one in status["doors"] if one["answered"] == one["workers"]]
            if not status["store"]["reachable"] or len(heard) < len(doors):
                return False
        return True

    seen = []
    try:
        await until(are_in_touch, seconds=60, longest_delay=0.3)
    except AssertionError:
        raise AssertionError(f"the doors are not back in touch: {seen}") from None
