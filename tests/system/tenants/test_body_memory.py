"""When bodies fill --max-buffered-size, the lowest priority gives way, with a true status."""

import asyncio

import pytest

from tests.support.mock_engine import decoded
from tests.support.replies import END, event, parse_response
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import plain
from tests.system.tenants.parts import HIGH, LOW, log_lines, send, tenants

# Eight of these fit.
PROMPT = "x" * 12_000
BUDGET = {"max-buffered-size": 100_000, "max-body-size": 100_000}
PAIRS = pytest.mark.parametrize(
    "pair", [tenants(a=LOW, b=HIGH), tenants(a={}, b={})], ids=["priorities", "peers"]
)
WAYS = pytest.mark.parametrize("path", [COMPLETIONS, f"{COMPLETIONS}/"], ids=["short cut", "quart"])


async def fill(pd, tenant, count=8, path=COMPLETIONS, stream=False):
    sent, before = [], (await pd.status())["in_flight"]
    for number in range(1, count + 1):
        body = {"prompt": PROMPT, "stream": stream}
        sent.append(pd.posting(body, path, {"authorization": f"Bearer {tenant}"}))
        await pd.until_status(lambda status, n=number: status["in_flight"] == before + n)
    return sent


def gave_way(answer):
    return (
        answer.status == 429 and "bodies may take" in answer.error and answer.headers["retry-after"]
    )


def answer_all(engine):
    engine.answer = decoded
    for request in engine.requests:
        if not request.closed.is_set():
            decoded(request)


@PAIRS
@WAYS
@pytest.mark.parametrize("state", ["queued", "held", "running"])
async def test_the_newest_request_gives_way(rig, fleet, tmp_path, pair, path, state):
    engine, log = await rig.mock(decoded), tmp_path / "usage.jsonl"
    slots = {"max-per-rank": 1 if state == "queued" else 100}
    pd = await fleet(plain(engine) | pair | BUDGET | slots | {"usage-log": str(log)})
    if state == "held":
        assert (await pd.post(b"", "/pause")).status == 200
    engine.answer = None
    engine.requests.clear()
    *older, newest = await fill(pd, "a", path=path)
    assert gave_way(await send(pd, "a", PROMPT))
    other = send(pd, "b", PROMPT)
    assert gave_way(await newest)
    [line] = await log_lines(log, 1)
    assert (line["tenant"], line["status"], line["prompt_tokens"]) == ("a", 429, 0)
    assert line["request_id"] == newest.result().headers["x-request-id"]
    assert (await pd.status())["buffered_bytes"] <= 100_000
    answer_all(engine)
    if state == "held":
        await pd.post(b"", "/resume")
    assert {answer.status for answer in await asyncio.gather(other, *older)} == {200}


@WAYS
async def test_a_slow_upload_gives_way_but_not_for_a_promise(rig, fleet, path):
    pd = await fleet(plain(await rig.mock(decoded)) | tenants(a=LOW, b=HIGH) | BUDGET)

    async def upload(tenant, sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {tenant}\r\n"
        writer.write(f"{head}content-length: 99000\r\n\r\n".encode() + b" " * sent)
        return reader, writer

    reader, slow = await upload("a", 95_000)
    await pd.until_status(lambda status: status["buffered_bytes"] == 95_000)
    _, promise = await upload("b", 1)
    await pd.until_status(lambda status: status["buffered_bytes"] == 95_001)
    assert (await send(pd, "b", PROMPT)).status == 200
    assert gave_way(parse_response(await reader.readuntil(b"}}")))
    slow.close()
    promise.close()


@PAIRS
async def test_streams_are_never_cut_and_leave_headroom(rig, fleet, pair):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | pair | BUDGET)
    streams = await fill(pd, "a", stream=True)
    await until(lambda: len(engine.requests) == 8)
    for request in engine.requests:
        request.start_stream()
    for request in engine.requests[:5]:
        request.chunk(event(0))
    assert gave_way(await streams[-1])
    await pd.until_status(lambda status: status["buffered_bytes"] <= 90_000)
    running = [one for one, task in zip(engine.requests, streams, strict=True) if not task.done()]
    for request in running[5:]:
        request.chunk(event(0))
    assert gave_way(await send(pd, "a", PROMPT))
    engine.answer = decoded
    assert (await send(pd, "b", PROMPT)).status == 200
    for request in running:
        request.end_stream(END)
    answers = await asyncio.gather(*streams)
    assert all(one.body == event(0) + END for one in answers[:6])
    assert all(one.body == event(0) + END or gave_way(one) for one in answers)


async def test_a_reload_changes_who_gives_way(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | tenants(a=HIGH, b=LOW) | BUDGET)
    *older, newest = await fill(pd, "a")
    assert gave_way(await send(pd, "b", PROMPT))
    assert (await pd.reload(plain(engine) | tenants(a=LOW, b=HIGH) | BUDGET)).status == 200
    other = send(pd, "b", PROMPT)
    assert gave_way(await newest)
    answer_all(engine)
    assert {answer.status for answer in await asyncio.gather(other, *older)} == {200}
