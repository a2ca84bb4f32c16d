"""With 256 descriptors, clients hear that the fault is ours, and probes are still answered."""

import asyncio

import pytest

from tests.support.mock_engine import decoded
from tests.support.replies import parse_response
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("kind", ["pd", "dp"])


async def probe(proxy, path="/live"):
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
    answer = parse_response(await asyncio.wait_for(reader.read(), 10))
    writer.close()
    return answer


def names_us(answer):
    return answer.status == 429 and "proxy is at its limit of 256 file descriptors" in answer.error


@pytest.mark.parametrize("route", [COMPLETIONS, f"{COMPLETIONS}/"], ids=["short cut", "quart"])
async def test_clients_beyond_the_limit_are_refused_and_all_recovers(real, kind, route):
    proxy = await real(kind, descriptors=256)
    engine = proxy.decoder
    engine.answer = None
    clients = [proxy.posting(path=route) for _ in range(200)]
    await until(lambda: len(engine.requests) + sum(one.done() for one in clients) == 200, 30)
    refusals = [one.result() for one in clients if one.done()]
    assert all(map(names_us, refusals))
    assert refusals[0].headers["retry-after"] == "1"
    assert len(engine.requests) >= 40
    assert (await probe(proxy, "/health")).status == 200
    assert {member["state"] for member in (await probe(proxy, "/status")).json["members"]} == {"up"}

    engine.answer = decoded
    for request in engine.requests:
        decoded(request)
    answers = await asyncio.gather(*clients)
    assert sum(answer.status == 200 for answer in answers) == 200 - len(refusals)
    answers = await asyncio.gather(*(proxy.post() for _ in range(20)))
    assert {answer.status for answer in answers} == {200}


async def test_connections_that_say_nothing_make_way(real, kind):
    proxy = await real(kind, descriptors=256)
    silent = [await asyncio.open_connection("127.0.0.1", proxy.port) for _ in range(300)]
    assert (await probe(proxy)).status == 200
    assert names_us(parse_response(await asyncio.wait_for(silent[0][0].read(), 10)))

    async def served():
        return (await proxy.post()).status == 200

    await until(served)
    for _, writer in silent:
        writer.close()
