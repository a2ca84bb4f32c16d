"""Real front doors are rolled behind real balancers, under clients that never retry."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter

import aiohttp
import pytest

from engine_sim.faults import Fault
from lockstep_cli.local_cluster import LocalCluster
from tests.support.doors import running_store
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, Client
from tests.support.waiting import until
from tests.support.workers import PATIENCE
from tests.system.doors.balancers import find, start_balancer


class Clients:
    """Short requests, streamed and not, each of which has its number as its tag."""

    def __init__(self, balancer):
        self.answered, self.failures = 0, []
        self._balancer, self._numbers, self._is_enough = balancer, itertools.count(), False

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._keep_asking()) for _ in range(4)]
        return self

    async def __aexit__(self, *_):
        self._is_enough = True
        await asyncio.gather(*self._tasks)

    async def until_more(self, count):
        wanted = self.answered + count
        await until(lambda: self.answered >= wanted or self.failures, seconds=30)
        assert self.failures == []

    async def _keep_asking(self):
        while not (self._is_enough or self.failures):
            number = next(self._numbers)
            body, tag = question(CHAT, "a", 10, bool(number % 2)), {"x-sim-tag": str(number)}
            try:
                answer = await self._balancer.post(body, CHAT, tag)
                assert answer.texts == [right_answer(CHAT, "a", 10)]
            except (aiohttp.ClientError, AssertionError) as error:
                self.failures.append(repr(error))
            self.answered += 1
            await asyncio.sleep(0.01)  # the doors need CPU to start


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("name", "sharing"), [("nginx", "store"), ("haproxy", "store"), ("nginx", "no store")]
)
async def test_rolling_every_door_fails_no_client(rig, processes, tmp_path, name, sharing):
    find(name)
    engine = await rig.sim("decode", connector="none", request_log=str(tmp_path / "requests"))
    async with contextlib.AsyncExitStack() as stack:
        flags = (
            (await stack.enter_async_context(running_store())).flags if sharing == "store" else ()
        )
        doors = [
            await processes.pd("--connector", "none", "--workers", count, *flags, start=False)
            for count in (1, 2)
        ]
        # The engine registers, so a door that has just opened its port has no member.
        await rig.join("decode", engine.address, *doors, flags=flags[2:])
        await asyncio.gather(*map(start, doors))
        cluster = await stack.enter_async_context(LocalCluster())
        await cluster.wait_until(service := start_balancer(cluster, name, doors))
        balancer = Client(rig.http, service.port)
        for door in doors:
            streams = await open_long_streams(balancer, door, engine)
            async with Clients(balancer) as clients:
                await clients.until_more(20)
                assert await door.stop() == 0
                await start(door)
                await clients.until_more(20)
            assert clients.failures == []
            for stream in streams:
                assert (await stream).texts == [right_answer(CHAT, "long", 10)]
            # No request has run twice.
            lines = (tmp_path / "requests").read_text().splitlines()
            tags = Counter(json.loads(line)["tag"] for line in lines)
            assert [tags[str(n)] for n in range(clients.answered)] == [1] * clients.answered
            (tmp_path / "requests").unlink()


async def start(door):
    async def is_healthy():
        return (await door.get("/health")).status == 200

    await door.start()
    await until(is_healthy, PATIENCE)


async def open_long_streams(balancer, door, engine):
    """Open streams that outlast the signal, until the door has one."""
    streams = []
    while b"\nlockstep_requests_in_flight 0" in (await door.get("/metrics")).body:
        before = engine.routes.snapshot()["tokens"]
        engine.routes.faults.add(Fault("delay", after_tokens=2, seconds=2))
        streams.append(balancer.posting(question(CHAT, "long", 10, stream=True), CHAT))
        await until(lambda: engine.routes.snapshot()["tokens"] >= before + 2)  # noqa: B023
    assert streams
    return streams
