"""Clients that are slow or that vanish, whichever way their requests come in."""

import asyncio
import json

import pytest

from tests.support.clock import advance
from tests.support.mock_engine import Flood, decoded, whole_answer
from tests.support.replies import END, event
from tests.support.rig import COMPLETIONS
from tests.support.waiting import settled
from tests.system.server.conftest import BODY, HEALTH

# Or most of a long wait would go into probing the engine.
FEW_PROBES = ("--probe-interval", 20)


async def test_only_a_connection_that_waits_for_its_reply_outlasts_75_s(way, skipping_clock):
    waiting = await way.start(*FEW_PROBES, answer=None)
    waiting.send(way.request())
    request = await way.engine.next_request()
    way.engine.answer = decoded
    silent, served, dripping = [await way.connect() for _ in range(3)]
    assert (await served.ask(way.request())).status == 200
    for byte in way.head()[:7]:
        dripping.send(bytes([byte]))
        await advance(10)
    assert not any(client.reader.at_eof() for client in (silent, served, dripping))
    for client in (silent, served, dripping):
        assert await client.is_closed()
    decoded(request)
    assert (await waiting.answer()).status == 200


async def test_a_body_that_drips_gets_408(way, skipping_clock):
    client = await way.start("--request-timeout", 2)
    client.send(way.head("content-length: 99"))
    for _ in range(3):
        client.send(b" ")
        await advance(0.5)
    answer = await client.answer()
    assert (answer.status, answer.error) == (408, "the request body did not arrive in 2 s")
    assert await client.is_closed(1)


async def test_a_refused_upload_is_not_awaited_for_long(way, skipping_clock):
    client = await way.start("--max-body-size", "1KiB")
    assert (await client.ask(way.head("content-length: 9999"))).status == 413
    assert await client.is_closed(6)


async def test_a_slow_reader_throttles_the_engine_and_misses_nothing(way):
    client = await way.start(answer=None)
    client.send(way.request() + HEALTH)
    request = await way.engine.next_request()
    request.start_stream()
    block, total = b"".join(event(f"{number:016000}") for number in range(4)), 1000
    flood = Flood(request, block, total)
    assert await settled(lambda: flood.written) < total * 0.75
    assert (await client.answer()).body == block * total + END
    assert (await client.answer()).status == 200
    await flood.task


async def test_a_pipeline_stops_while_its_replies_are_unread(way):
    reply = json.dumps(whole_answer(COMPLETIONS)).encode().ljust(2**20)
    client = await way.start(answer=lambda request: request.reply(reply))
    client.send(way.request() * 40)
    assert await settled(lambda: len(way.engine.requests)) < 20
    assert {len((await client.answer()).body) for _ in range(40)} == {2**20}


async def test_what_follows_an_open_request_is_not_read_without_end(way):
    client = await way.start(answer=None)
    client.send(way.request())
    request = await way.engine.next_request()

    async def send_more():
        for _ in range(64):
            client.send(bytes(2**20))
            await client.writer.drain()

    sending = asyncio.create_task(send_more())
    assert not await settled(sending.done)
    sending.cancel()
    decoded(request)


@pytest.mark.parametrize("how", ["close", "abort"])
@pytest.mark.parametrize("after", [b"", HEALTH], ids=["alone", "pipelined"])
async def test_a_client_that_vanishes_ends_its_request(way, rig, caplog, how, after):
    await way.start(answer=None)
    for is_streaming in (False, True):
        client = await way.connect()
        client.send(way.request() + after)
        request = await way.engine.next_request()
        if is_streaming:
            request.start_stream()
            request.chunk(event(1))
            await client.reader.readuntil(event(1))
        getattr(client.writer.transport, how)()
        await asyncio.wait_for(request.closed.wait(), 5)
        await rig.books_at_zero()
    assert sum(message.endswith("client left") for message in caplog.messages) == 2


async def test_a_client_that_vanishes_during_its_upload_leaves_nothing(way, rig):
    client = await way.start()
    client.send(way.head("content-length: 99") + BODY)
    await way.proxy.until_status(lambda status: status["buffered_bytes"] == len(BODY))
    client.writer.close()
    await rig.books_at_zero()
    await asyncio.wait_for(way.proxy.drain(), 5)
    assert way.engine.requests == []
