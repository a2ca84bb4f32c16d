"""A tenant that floods the front door is slowed down and refused, and no other is."""

import asyncio
import contextlib
from collections import Counter

import pytest

from registry import clock
from tests.support.mock_engine import decoded
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import plain
from tests.system.limits.test_overload import slow_loop  # noqa: F401
from tests.system.tenants.parts import HIGH, LOW, key, log_lines, send, tenants

LIMITED = LOW | {"requests-per-minute": 1}
BODY = b'{"prompt":"hi"}'


@contextlib.asynccontextmanager
async def storm(pd, tenant, line=f"POST {COMPLETIONS}", body=BODY, connections=50):
    """Each connection asks again as soon as it has its answer. Yields the answers' heads."""
    head = f"{line} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {tenant}\r\n"
    request, heads = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body, []

    async def ask_again_and_again():
        reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
        with contextlib.closing(writer):
            while True:
                writer.write(request)
                heads.append(head := await reader.readuntil(b"\r\n\r\n"))
                await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))

    clients = [asyncio.create_task(ask_again_and_again()) for _ in range(connections)]
    try:
        yield heads
        assert not any(client.done() for client in clients)
    finally:
        for client in clients:
            client.cancel()
        await asyncio.wait(clients)


def statuses(heads):
    return Counter(int(head.split()[1]) for head in heads)


@pytest.mark.parametrize(
    ("tenant", "line", "status", "per_second"),
    [
        ("limited", f"POST {COMPLETIONS}", 429, 100),
        ("limited", f"POST {COMPLETIONS}/", 429, 100),
        ("wrong", f"POST {COMPLETIONS}", 401, 100),
        ("low", "GET /v1/models", 200, 100),
        ("low", "GET /live", 200, 100),
        ("low", "POST /tokenize", 200, 250),
    ],
)
async def test_a_storm_is_paced(rig, fleet, skipping_clock, tenant, line, status, per_second):
    engine = await rig.mock(decoded)
    engine.models = ["simulated"]
    pd = await fleet(plain(engine) | tenants(chat=HIGH, limited=LIMITED, low=LOW))
    async with storm(pd, tenant, line) as heads:
        await until(lambda: len(heads) > 6 * per_second)  # its allowance is five seconds' worth
        before = len(heads)
        await asyncio.sleep(1)
        assert 0.8 * per_second < statuses(heads[before:])[status] < 1.2 * per_second
        started = clock.now()
        assert (await send(pd, "chat")).status == 200
        assert (await send(pd, "limited")).status in (200, 429)
        assert (await pd.get("/health")).status == 200
        assert clock.now() - started < 0.2  # on the skipping clock, so none was held


async def test_a_held_refusal_is_like_any_other(rig, fleet, skipping_clock, tmp_path):
    log = tmp_path / "usage.jsonl"
    config = tenants(chat=HIGH, limited=LIMITED) | {"usage-log": str(log)}
    pd = await fleet(plain(await rig.mock(decoded)) | config)
    async with storm(pd, "limited") as heads:
        await until(lambda: len(heads) > 600)
        # Every connection is waiting for an answer, and none of those is an open request.
        await pd.until_status(lambda status: status["in_flight"] == status["buffered_bytes"] == 0)
    assert all(b"retry-after: " in head and b"x-ratelimit-limit" in head for head in heads[-50:])
    assert len(await log_lines(log, len(heads))) <= len(heads) + 50


async def test_a_storm_against_a_full_queue_is_paced_too(rig, fleet, skipping_clock):
    engine = await rig.mock()
    config = tenants(chat=HIGH, low=LOW) | {"max-per-rank": 1, "queue-size": 5}
    pd = await fleet(plain(engine) | config)
    async with storm(pd, "low") as heads:
        await until(lambda: len(heads) > 600)
        before = len(heads)
        chat = send(pd, "chat")
        await asyncio.sleep(1)
        assert 80 < statuses(heads[before:])[429] < 120
        engine.answer = decoded
        decoded(engine.requests[0])
        assert (await chat).status == 200


async def test_a_storm_of_large_bodies_is_refused_unread(rig, fleet, skipping_clock):
    pd = await fleet(plain(await rig.mock(decoded)) | tenants(chat=HIGH, limited=LIMITED))
    await send(pd, "limited")
    body = b'{"prompt":"%b"}' % (b"x" * 2**22)
    async with storm(pd, "limited", body=body, connections=8) as heads:
        await until(lambda: any(b"x-ratelimit" not in head for head in heads))
    assert statuses(heads).keys() == {429}


@pytest.mark.parametrize("stormer", [LOW, HIGH], ids=["priorities", "peers"])
async def test_a_late_loop_refuses_only_who_gives_way(rig, fleet, slow_loop, stormer):  # noqa: F811
    pd = await fleet(plain(await rig.mock(decoded)) | tenants(chat=HIGH, flood=stormer))
    async with storm(pd, "flood", connections=30) as heads:
        slow_loop(0.1)
        await until(lambda: statuses(heads)[429] > 30, seconds=60)
        for _ in range(5):
            assert (await pd.post(headers=key("chat"))).status == 200
        slow_loop(0)


async def test_a_burst_starts_a_few_at_a_time_and_others_pass_it(rig, fleet):
    engine = await rig.mock(decoded)
    config = tenants(chat=HIGH, flood=LOW, peer=LOW) | {"max-per-rank": 1000}
    pd = await fleet(plain(engine) | config)
    # All would otherwise wait for the question about salts, and go on in the order of their coming.
    assert (await send(pd, "flood", "flood")).status == 200
    names = ["flood"] * 200 + ["peer", "chat"]
    connections = [await asyncio.open_connection("127.0.0.1", pd.port) for _ in names]
    await pd.status()
    for name, (_, writer) in zip(names, connections, strict=True):
        body = b'{"prompt":"%b"}' % name.encode()
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {name}\r\n"
        writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
    for reader, writer in connections:
        assert b" 200 " in await reader.readline()
        writer.close()
    prompts = [request.json["prompt"] for request in engine.requests]
    assert {"chat", "peer"} <= set(prompts[:150])
