import asyncio

import pytest

from lockstep_cli.local_cluster import free_port
from tests.support.mock_engine import decoded
from tests.support.replies import END, event


@pytest.fixture
async def bootstrap(rig):
    server = await rig.mock()
    server.pages["/query"] = {"0": {"engine_id": "e0", "worker_addr": {}}}
    return server


@pytest.fixture
async def pd(start, bootstrap):
    return await start("mooncake", prefiller_options=f",kv={bootstrap.address}")


async def test_the_legs_are_open_together(pd, bootstrap, prefiller, decoder):
    posting = pd.posting()
    prefill, decode = await prefiller.next_request(), await decoder.next_request()
    transfer = {"transfer_id": f"xfer-{prefill.headers['x-request-id']}"}
    assert prefill.json["kv_transfer_params"] == transfer | {
        "do_remote_decode": True,
        "do_remote_prefill": False,
    }
    assert decode.json["kv_transfer_params"] == transfer | {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "remote_bootstrap_addr": f"http://{bootstrap.address}",
        "remote_engine_id": "e0",
    }
    prefill.reply({})
    await pd.until_status(lambda status: [m["in_flight"] for m in status["members"]] == [0, 1])
    decoded(decode)
    assert (await posting).texts == ["decoded"]


async def test_a_decoders_refusal_closes_the_prefill(pd, prefiller, decoder):
    posting = pd.posting()
    prefill = await prefiller.next_request()
    (await decoder.next_request()).reply(b'{"error": "no"}', 400)
    assert (await posting).body == b'{"error": "no"}'
    await asyncio.wait_for(prefill.closed.wait(), 5)


@pytest.mark.parametrize("status", [200, 500])
async def test_a_prefill_that_ends_late_changes_nothing(pd, prefiller, decoder, status):
    async with asyncio.timeout(10):
        reader, writer = await pd.connect()
        prefill, decode = await prefiller.next_request(), await decoder.next_request()
        decode.start_stream()
        decode.chunk(event({"choices": []}))
        await reader.readuntil(b"choices")
        prefill.reply({}, status)
        now = await pd.until_status(lambda now: now["members"][0]["in_flight"] == 0)
        assert now["members"][0]["hand_offs"] == 0
        decode.end_stream(END)
        assert END in await reader.readuntil(b"\r\n0\r\n\r\n")
    writer.close()


async def test_ranks_are_learnt_once_and_again_after_a_failure(pd, bootstrap, prefiller, decoder):
    prefiller.answer, decoder.answer = lambda request: request.reply({}), decoded
    bootstrap.pages["/query"] = {"0": {"engine_id": "e0"}, "1": {"engine_id": "e1"}}
    await asyncio.gather(*(pd.post() for _ in range(4)))
    ranks = {
        r.headers["x-request-id"]: r.headers["x-data-parallel-rank"] for r in prefiller.requests
    }
    assert sorted(ranks.values()) == ["0", "0", "1", "1"]
    for decode in decoder.requests:
        named = decode.json["kv_transfer_params"]["remote_engine_id"]
        assert named == "e" + ranks[decode.headers["x-request-id"]]
    assert bootstrap.gets.count("/query") == 1

    bootstrap.pages["/query"] = {"0": {"engine_id": "restarted"}}
    decoder.answer = lambda request: request.reply({}, 500)
    for _ in range(2):
        await pd.post()
    assert decoder.requests[-1].json["kv_transfer_params"]["remote_engine_id"] == "restarted"


@pytest.mark.parametrize(
    ("table", "cause"), [({}, "has no rank 0"), ([], "cannot use"), (None, "it answered 404")]
)
async def test_a_bad_table_is_a_502_and_is_not_kept(pd, bootstrap, decoder, table, cause):
    good, bootstrap.pages["/query"] = bootstrap.pages["/query"], table
    answer = await pd.post()
    assert (answer.status, decoder.requests) == (502, [])
    assert cause in answer.error
    bootstrap.pages["/query"], decoder.answer = good, decoded
    assert (await pd.post()).status == 200


async def test_a_missing_bootstrap_server_is_named(start, caplog):
    address = f"127.0.0.1:{free_port()}"
    answer = await (await start("mooncake", prefiller_options=f",kv={address}")).post()
    assert answer.status == 502
    assert f"at {address}" in caplog.text
