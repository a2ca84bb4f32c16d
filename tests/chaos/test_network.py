"""The relays must really lose packets, or the chaos run would prove nothing about networks."""

import asyncio

import pytest

from tests.chaos.network import RELAY_HOST, Relay
from tests.support.waiting import until


@pytest.fixture
async def relay(rig):
    relay = Relay((await rig.sim("decode")).port)
    await relay.listen()
    yield relay
    relay.close()


async def ask(connection):
    reader, writer = await connection
    writer.write(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")


def dial(relay):
    return asyncio.create_task(asyncio.open_connection(RELAY_HOST, relay.port))


async def test_old_connections_go_silent_and_new_ones_work(relay):
    await ask(old := dial(relay))
    await relay.silence_old_connections()
    unanswered = asyncio.create_task(ask(old))
    await ask(dial(relay))
    assert not (await asyncio.wait([unanswered], timeout=0.2))[0]
    unanswered.cancel()
    assert relay.has_waiting_clients()
    (await old)[1].close()
    await until(lambda: not relay.has_waiting_clients())


async def test_a_partition_holds_everything_up_until_it_heals(relay):
    await ask(old := dial(relay))
    relay.set_cut(True)
    new = dial(relay)
    askings = [asyncio.create_task(ask(one)) for one in (old, new)]
    assert not (await asyncio.wait([new, *askings], timeout=0.2))[0]
    relay.set_cut(False)
    await asyncio.gather(*askings)
