import asyncio
import contextlib

import h2.connection
import h2.events
import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import parse_response, right_text
from tests.support.waiting import settled, until

pytestmark = pytest.mark.usefixtures("skipping_clock")

SMALL = ("--max-body-size", "4KiB", "--max-buffered-size", "6KiB")
BODY = {"prompt": "x" * 4000}


async def test_a_request_waits_for_a_decode_slot_before_its_prefill(start, prefillers, decoders):
    decoders[0].answer = None
    pd = await start("--max-per-rank", 2, "--queue-size", 1, only_one=True)
    postings = [pd.posting() for _ in range(3)]
    await pd.until_status(lambda status: status["waiting"]["decoder"] == 1)
    refused = await pd.post()
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    running = [await decoders[0].next_request() for _ in range(2)]
    assert len(prefillers[0].requests) == 2
    decoders[0].answer = decoded
    for request in running:
        decoded(request)
    assert {answer.status for answer in await asyncio.gather(*postings)} == {200}


async def test_a_node_has_slots_for_each_of_its_ranks(rig):
    cluster = await start_cluster(rig, "nixl", "--max-per-rank", 2, way="link", decoders=3)
    for decoder in cluster.decoders:
        decoder.routes.faults.add(Fault("hang", times=-1))
    postings = [cluster.pd.posting() for _ in range(8)]
    await cluster.pd.until_status(lambda status: status["waiting"]["decoder"] == 2)
    await until(lambda: cluster.decoded("open") == 6)
    for posting in postings:
        posting.cancel()


async def test_no_handle_goes_stale_behind_full_decoders(rig):
    cluster = await start_cluster(rig, "nixl", "--max-per-rank", 2)
    held = []
    postings = [cluster.pd.posting({"prompt": str(n), "max_tokens": 9}) for n in range(20)]
    await until(
        lambda: held.append(cluster.prefilled("kv_held")) or all(p.done() for p in postings)
    )
    assert [p.result().texts for p in postings] == [[right_text(str(n), 9)] for n in range(20)]
    assert max(held) <= 2


async def test_a_retry_keeps_its_place(start, decoders):
    decoders[0].answer = None
    pd = await start("--max-per-rank", 1, "--queue-size", 2, only_one=True)
    postings = []
    for prompt in "abc":
        postings.append(pd.posting({"prompt": prompt}))
        await pd.until_status(lambda status: status["in_flight"] == len(postings))
    first = await decoders[0].next_request()
    decoders[0].answer = decoded
    first.reply({}, 500)
    assert {answer.status for answer in await asyncio.gather(*postings)} == {200}
    assert [request.json["prompt"] for request in decoders[0].requests] == list("abac")


@pytest.mark.parametrize("chunked", [False, True])
async def test_bodies_share_one_budget(start, decoders, chunked):
    async def in_pieces():
        for _ in range(4):
            yield b" " * 1000

    decoders[0].answer = None
    pd = await start(*SMALL)
    posting = pd.posting(BODY)
    request = await decoders[0].next_request()
    refused = await (
        pd.ask("POST", "/v1/completions", data=in_pieces()) if chunked else pd.post(BODY)
    )
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert (await pd.post()).status == 200
    decoded(request)
    await posting
    decoders[0].answer = decoded
    assert (await pd.post(BODY)).status == 200


@pytest.mark.parametrize("link", ["http", "auto"])
async def test_a_full_dp_proxy_sends_the_request_elsewhere(rig, prefillers, decoders, link):
    pd = await rig.pd("--prefill", prefillers[0].address, "--link", link)
    decoders[0].answer = None
    nodes = [await rig.dp("--rank", engine.address, *SMALL, pd=pd) for engine in decoders]
    await pd.until_status(lambda status: len(status["members"]) == 3)
    await pd.until_decoders_use("link" if link == "auto" else link)
    filling = nodes[0].posting(BODY)
    await decoders[0].next_request()
    assert [(await pd.post({"prompt": "x" * 3000})).status for _ in range(2)] == [200, 200]
    assert len(prefillers[0].requests) == 2
    filling.cancel()


async def test_a_client_has_only_so_long_to_send_its_body(start):
    pd = await start("--request-timeout", 0.1)
    reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{")
    answer = parse_response(await asyncio.wait_for(reader.read(), 10))
    assert (answer.status, answer.error) == (408, "the request body did not arrive in 0.1 s")
    writer.close()


async def open_http2(proxy):
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    client = h2.connection.H2Connection()
    client.initiate_connection()
    writer.write(client.data_to_send())
    return client, reader, writer


async def test_a_refused_upload_takes_no_other_http2_stream_with_it(start, decoders):
    decoders[0].answer = None
    client, reader, writer = await open_http2(await start("--request-timeout", 0.1))

    async def until_ended(stream):
        events = []
        while not any(
            isinstance(e, h2.events.StreamEnded) and e.stream_id == stream for e in events
        ):
            writer.write(client.data_to_send())
            data = await asyncio.wait_for(reader.read(65536), 10)
            assert data, "the connection was closed"
            events += client.receive_data(data)

    pseudo = {"method": "POST", "path": "/v1/completions", "scheme": "http", "authority": "x"}
    for stream in (1, 3):
        client.send_headers(stream, [(f":{name}", value) for name, value in pseudo.items()])
        client.send_data(stream, b"{}", end_stream=stream == 1)
    await until_ended(3)
    request = await decoders[0].next_request()
    client.send_data(3, b" ")
    writer.write(client.data_to_send())
    assert not await settled(request.closed.is_set)
    decoded(request)
    await until_ended(1)
    writer.close()


async def test_an_http2_connection_must_send_a_request(rig):
    _, reader, writer = await open_http2(await rig.pd())
    with contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 80)
    assert reader.at_eof() or reader.exception()
    writer.close()
