import asyncio

import pytest
import zmq

from lockstep_cli.local_cluster import free_port
from proxy_core.link import records
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import END, event
from tests.support.rig import PATIENT
from tests.support.waiting import settled, until


@pytest.fixture
async def pd(rig):
    return await rig.pd("--prefill", (await rig.mock(prefilled)).address, "--max-attempts", 1)


async def linked_rank(rig, pd, *flags):
    rank = await rig.mock()
    rank.dp = await rig.dp("--rank", rank.address, *flags, pd=pd)
    await pd.until_decoders_use("link")
    return rank


async def open_stream(pd, rank):
    reader, writer = await pd.connect()
    request = await rank.next_request()
    request.start_stream()
    request.chunk(event(0))
    await reader.readuntil(event(0))
    return reader, writer, request


class FakeNode:
    """A member whose HTTP side works, and whose end of the link is played by the test."""

    async def join(self, rig, pd, version=records.VERSION):
        self.engine, port = await rig.mock(decoded), free_port()
        self.router = rig.peer(zmq.ROUTER, bind=f"127.0.0.1:{port}").socket
        await rig.peer(zmq.DEALER, pd.register).send(
            type="D",
            http_address=self.engine.address,
            incarnation="one",
            link={"port": port, "version": version},
        )
        await pd.until_serving()
        return self

    async def receive(self):
        self.peer, message = await asyncio.wait_for(self.router.recv_multipart(), 10)
        return records.decode([message])

    async def send(self, *batch):
        await self.router.send_multipart([self.peer, records.encode(list(batch))])


async def test_one_requests_failure_touches_no_other(rig, pd):
    rank = await linked_rank(rig, pd)
    cut, left, whole = [await open_stream(pd, rank) for _ in range(3)]
    cut[2].cut()
    await cut[0].readuntil(b'data: {"error"')
    left[1].close()
    await left[2].closed.wait()
    whole[2].end_stream(END)
    assert b"error" not in await whole[0].readuntil(END)


async def test_many_streams_keep_their_own_bytes_in_order(rig, pd):
    rank = await linked_rank(rig, pd)
    postings = [pd.posting({"prompt": str(number), "stream": True}) for number in range(100)]
    requests = [await rank.next_request() for _ in postings]
    for request in requests:
        request.start_stream()
    for step in range(50):
        for request in requests:
            request.chunk(event({"choices": [{request.json["prompt"]: step}]}))
        await asyncio.sleep(0.001)  # the engine's step
    for request in requests:
        request.end_stream(END)
    for number, posting in enumerate(postings):
        tokens = [{"choices": [{str(number): step}]} for step in range(50)]
        assert (await posting).body == b"".join(map(event, tokens)) + END


async def test_an_event_larger_than_a_zeromq_frame(rig, pd):
    rank, huge = await linked_rank(rig, pd), event("x" * 65 * 2**20)
    rank.answer = lambda request: (request.start_stream(), request.end_stream(huge + END))
    assert (await pd.post(timeout=PATIENT)).body == huge + END


async def test_the_dp_proxys_own_limit_holds(rig, pd):
    rank = await linked_rank(rig, pd, "--max-body-size", "1KiB")
    answer = await pd.post({"prompt": "x" * 900_000})
    assert (answer.status, answer.error) == (
        413,
        "the request body is over the limit of 1024 bytes",
    )
    rank.answer = decoded
    assert (await pd.post()).texts == ["decoded"]


async def test_a_restarted_dp_proxy_is_linked_again(rig, pd):
    rank = await linked_rank(rig, pd)
    reader, _, request = await open_stream(pd, rank)
    await rank.dp.stop()
    await reader.readuntil(b"shutting down")
    await request.closed.wait()
    await rank.dp.start()
    await pd.until_decoders_use("link")
    rank.answer = decoded
    assert (await pd.post()).texts == ["decoded"]


async def test_a_stream_outlives_its_nodes_lease(rig):
    pd = await rig.pd("--prefill", (await rig.mock(prefilled)).address, "--lease", 1.5)
    rank = await linked_rank(rig, pd, "--heartbeat", 600)
    reader, _, request = await open_stream(pd, rank)
    await pd.until_status(lambda status: len(status["members"]) == 1)
    request.end_stream(END)
    assert b"error" not in await reader.readuntil(END)


async def test_two_front_doors_share_a_node(rig, pd):
    other = await rig.pd("--prefill", (await rig.mock(prefilled)).address)
    rank = await linked_rank(rig, pd, "--pd-proxy", other.register)
    await other.until_decoders_use("link")
    kept, dropped = await open_stream(pd, rank), await open_stream(other, rank)
    await other.stop()
    await dropped[2].closed.wait()
    kept[2].end_stream(END)
    assert b"error" not in await kept[0].readuntil(END)


@pytest.mark.parametrize("case", ["silent", "another process", "another version"])
async def test_http_is_used_where_the_link_cannot_be(rig, pd, case):
    node = await FakeNode().join(rig, pd, version=99 if case == "another version" else 1)
    if case == "another process":
        assert await node.receive() == [records.Hello("one")]
        await node.send(records.Hello("two"))
        await node.receive()  # it has hung up, and dials again
    assert (await pd.post()).texts == ["decoded"]


async def test_an_upload_waits_for_credit_while_others_pass(rig, pd):
    node = await FakeNode().join(rig, pd)
    await node.receive()
    await node.send(records.Hello("one"))
    await pd.until_decoders_use("link")
    large, seen = pd.posting({"prompt": "x" * 5_000_000}), []

    def uploaded():
        return sum(len(r.data) for r in seen if isinstance(r, records.Data) and r.id == 0)

    while uploaded() < records.WINDOW:
        seen += await node.receive()
    small = pd.posting()
    while not any(isinstance(r, records.Data) and r.id == 1 for r in seen):
        seen += await node.receive()
    assert uploaded() < 1.5 * records.WINDOW
    reply = b'{"choices": [{"index": 0, "text": "ok"}]}'
    await node.send(records.Head(1, 200, []), records.Data(1, reply), records.End(1))
    assert (await small).body == reply
    large.cancel()
    assert (await node.receive())[0] == records.Abort(0)
    # The front door now uploads it again, to have its KV released.
    await node.send(records.Fail(2, 500, "no"))


async def test_a_message_that_cannot_be_read_fails_requests_instead_of_hanging_them(rig, pd):
    node = await FakeNode().join(rig, pd)
    await node.receive()
    await node.send(records.Hello("one"))
    await pd.until_decoders_use("link")
    posting = pd.posting()
    await node.receive()
    await node.router.send_multipart([node.peer, b"\xc1"])
    assert (await posting).status == 502
    assert "cannot read" in (await posting).error


async def test_the_dp_proxy_refuses_what_no_pd_proxy_would_send(rig):
    rank, port = await rig.mock(), free_port()
    dp = await rig.dp("--rank", rank.address, "--link-port", port)
    await dp.until_serving()
    dealer = rig.peer(zmq.DEALER, f"127.0.0.1:{port}").socket

    async def answer_to(message):
        await dealer.send(message)
        return records.decode(await asyncio.wait_for(dealer.recv_multipart(), 10))[0]

    assert await answer_to(b"\x92\x63\x90") == records.Hello("")  # version 99
    for opening, status in [
        (records.Open(1, b"/reset_prefix_cache", [], 2), 404),
        (records.Open(2, b"/v1/completions?a b", [], 2), 400),
        (records.Open(3, b"/v1/completions", [(b"a", b"1\r\nb: 2")], 2), 400),
        (records.Open(4, b"/v1/completions", [], 0), 400),
    ]:
        failure = await answer_to(records.encode([opening, records.Data(opening.id, b"{}")]))
        assert (failure.id, failure.status) == (opening.id, status)
    assert await settled(lambda: rank.requests) == []
    assert (await dp.status())["dropped_messages"]["malformed"] == 1


async def test_a_dp_proxy_aborts_the_requests_of_a_peer_that_vanishes(rig):
    rank, port = await rig.mock(), free_port()
    await (await rig.dp("--rank", rank.address, "--link-port", port)).until_serving()
    dealer = rig.peer(zmq.DEALER, f"127.0.0.1:{port}").socket
    await dealer.send(
        records.encode([records.Open(1, b"/v1/completions", [], 2), records.Data(1, b"{}")])
    )
    request = await rank.next_request()
    dealer.close(linger=0)
    await until(request.closed.is_set)
