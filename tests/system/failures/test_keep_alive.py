"""--sse-keep-alive-interval: a silent stream gets its head and comments."""

import asyncio
import json

import httpx
import pytest

from engine_sim.faults import Fault
from pd_proxy.filters.keep_alive import COMMENT
from proxy_core.http.events import payloads
from tests.support.clock import advance
from tests.support.cluster import start_cluster
from tests.support.mock_engine import Flood, decoded, prefilled
from tests.support.replies import END, Answer, event, question, right_answer
from tests.support.rig import COMPLETIONS, MESSAGES, RESPONSES, ROUTES
from tests.support.waiting import settled, until
from tests.system.relay.test_memory import bodies_alive  # noqa: F401

pytestmark = pytest.mark.usefixtures("skipping_clock")

OFTEN = ("--sse-keep-alive-interval", 0.05)
TOKEN = event({"choices": [{"index": 0, "text": "t"}]})
STREAM = {"prompt": "hi", "stream": True}


class Reader:
    """A client that reads a reply as it comes."""

    def __init__(self, client, url, body):
        self.response, self.body, self.is_reading = None, bytearray(), asyncio.Event()
        self.is_reading.set()
        self.task = asyncio.create_task(self._read(client, url, body))

    async def _read(self, client, url, body):
        async with client.stream("POST", url, json=body) as self.response:
            async for piece in self.response.aiter_raw():
                self.body += piece
                await self.is_reading.wait()

    async def more_comments(self):
        before = self.body.count(COMMENT)
        await until(lambda: self.body.count(COMMENT) >= before + 2)

    async def events(self):
        await self.task
        assert self.response.status_code == 200
        return bytes(self.body).replace(COMMENT, b"")


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
async def read(request):
    is_old = request.param == "HTTP/1.1"
    async with httpx.AsyncClient(trust_env=False, http1=is_old, http2=not is_old) as client:
        yield lambda pd, body=STREAM, path=COMPLETIONS: Reader(client, pd.url + path, body)


@pytest.fixture
async def pd(start, prefillers, decoders):
    """Its two engines wait for the test to answer."""
    prefillers[0].answer = decoders[0].answer = None
    return await start(*OFTEN, "--max-per-rank", 1, only_one=True)


async def test_comments_cover_every_wait_and_a_retry_stays_unseen(pd, prefillers, decoders, read):
    reader = read(pd)
    prefill = await prefillers[0].next_request()
    await reader.more_comments()
    assert reader.response.headers["content-type"].startswith("text/event-stream")
    assert reader.response.headers["x-request-id"]
    prefill.reply({}, 500)
    await reader.more_comments()
    prefilled(await prefillers[0].next_request())
    decode = await decoders[0].next_request()
    decode.start_stream()
    await reader.more_comments()
    decode.chunk(TOKEN + TOKEN[:20])
    await reader.more_comments()
    decode.end_stream(TOKEN[20:] + END)
    assert await reader.events() == 2 * TOKEN + END
    assert reader.body.count(TOKEN) == 2


async def test_a_request_that_has_its_head_outlasts_the_timeout(start, prefillers, decoders, read):
    prefillers[0].answer = decoders[0].answer = None
    pd = await start(*OFTEN, "--max-per-rank", 1, "--queue-timeout", 0.3, only_one=True)
    first = pd.posting()
    prefill = await prefillers[0].next_request()
    reader = read(pd)
    await reader.more_comments()
    await advance(1)
    prefillers[0].answer = prefilled
    prefilled(prefill)
    decoded(await decoders[0].next_request())
    assert (await first).status == 200
    decode = await decoders[0].next_request()
    decode.start_stream()
    decode.end_stream(TOKEN + END)
    assert await reader.events() == TOKEN + END


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("status", [400, 429, 500])
async def test_a_refusal_after_the_head_is_an_error_event(pd, prefillers, read, path, status):
    def refuse(request):
        request.reply({"error": {"message": 'too "long"', "param": "x", "code": status}}, status)

    reader = read(pd, question(path, "hi", stream=True), path)
    prefill = await prefillers[0].next_request()
    await reader.more_comments()
    prefillers[0].answer = refuse
    refuse(prefill)
    first, *rest = map(json.loads, payloads(await reader.events()))
    assert 'too "long"' in first["error"]["message"]
    if path == MESSAGES:
        kinds = {400: "invalid_request_error", 429: "rate_limit_error", 500: "overloaded_error"}
        assert first["error"]["type"] == kinds[status]
    else:
        assert (first["error"]["code"], first["error"]["param"]) == (status, "x")
    if path == RESPONSES:
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded", 500: "server_error"}
        failed = rest.pop()
        assert (first["sequence_number"], failed["sequence_number"]) == (0, 1)
        assert failed["response"]["error"]["code"] == codes[status]
    assert rest == []


async def test_a_whole_reply_after_the_head_is_an_error_event(pd, prefillers, decoders, read):
    reader = read(pd)
    await reader.more_comments()
    prefilled(await prefillers[0].next_request())
    decoded(await decoders[0].next_request())
    assert b"did not stream" in await reader.events()


async def test_a_reply_that_is_not_streamed_keeps_its_status(start, prefillers, read):
    prefillers[0].answer = None
    pd = await start(*OFTEN, only_one=True)
    whole = read(pd, {"prompt": "hi"})
    prefill = await prefillers[0].next_request()
    streamed = read(pd)
    await streamed.more_comments()
    streamed.task.cancel()
    prefill.reply({"error": {"message": "no"}}, 400)
    await whole.task
    assert (whole.response.status_code, COMMENT in whole.body) == (400, False)


async def test_a_stream_that_flows_gets_no_comment(rig, read):
    cluster = await start_cluster(rig, "nixl", "--sse-keep-alive-interval", 1, way="link")
    reader = read(cluster.pd, STREAM | {"max_tokens": 100_000})
    await advance(2.2)
    assert not reader.task.done()
    assert (b"data:" in reader.body, COMMENT in reader.body) == (True, False)
    reader.task.cancel()


async def test_a_resume_stays_unseen(rig, read):
    cluster = await start_cluster(rig, "nixl", *OFTEN)
    body = question(COMPLETIONS, "a", stream=True)
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=0.3, times=-1))
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=2, times=1))
    reader = read(cluster.pd, body)
    answer = Answer(200, {"content-type": "text/event-stream"}, await reader.events())
    assert answer.texts == [right_answer(COMPLETIONS, "a")]
    assert reader.body.index(COMMENT) < reader.body.index(b"data:") < reader.body.rindex(COMMENT)
    assert (await cluster.pd.status())["recovery"]["resumes"] == 1


async def test_a_split_request(rig, read):
    cluster = await start_cluster(rig, "p2p-nccl", *OFTEN)
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=0.3, times=-1))
    reader = read(cluster.pd, question(COMPLETIONS, ["a", "b"], stream=True))
    answer = Answer(200, {"content-type": "text/event-stream"}, await reader.events())
    assert answer.texts == [right_answer(COMPLETIONS, text) for text in "ab"]
    assert reader.body.startswith(COMMENT)


async def test_a_client_that_does_not_read_gets_none(pd, prefillers, decoders, read, monkeypatch):
    reader = read(pd)
    await reader.more_comments()
    reader.is_reading.clear()
    prefilled(await prefillers[0].next_request())
    decode = await decoders[0].next_request()
    decode.start_stream()
    block, total = event("x" * 1000) * 64, 400
    flood = Flood(decode, block, total)
    assert await settled(lambda: flood.written) < total
    marked = b": written while the client was behind\n\n"
    with monkeypatch.context() as patch:
        patch.setattr("pd_proxy.filters.keep_alive.COMMENT", marked)
        await advance(1)
    reader.is_reading.set()
    assert await reader.events() == block * total + END
    await flood.task


async def test_a_body_is_freed_however_it_ends(pd, rig, prefillers, bodies_alive):  # noqa: F811
    for leaves in (True, False):
        reader, writer = await pd.connect()
        await reader.readuntil(COMMENT)
        prefill = await prefillers[0].next_request()
        if leaves:
            writer.close()
        prefill.reply({}, 400)
        await rig.books_at_zero()
        await until(lambda: not bodies_alive())
        writer.close()
