import json

import pytest

from lockstep_cli.local_cluster import free_port
from tests.support.mock_engine import SALT, decoded
from tests.support.rig import Client
from tests.support.waiting import settled

pytestmark = pytest.mark.usefixtures("skipping_clock")

TELEMETRY = "/api/v1/telemetry"


@pytest.fixture
async def gated(rig, start, decoder):
    decoder.answer = decoded
    port = free_port()

    async def gated(*flags):
        return await start("lmcache", "--telemetry-port", port, *flags), Client(rig.http, port)

    return gated


async def report(telemetry, ids, kv_rank=0, world_size=2, event="request_store_finished"):
    body = {"event": event, "request_ids_set": ids, "model_name": "m"}
    shard = {"world_size": world_size, "kv_rank": kv_rank}
    return (await telemetry.post(body | shard, TELEMETRY)).json


async def test_the_decode_waits_for_every_shard_of_every_prompt(gated, prefiller, decoder):
    pd, telemetry = await gated()
    body = b'{"prompt": ["a", "b"], "n": 3}'
    posting = pd.posting(body)
    prefill = await prefiller.next_request()
    assert (prefill.json["n"], "kv_transfer_params" in prefill.json) == (1, False)
    first, second = (f"cmpl-{prefill.headers['x-request-id']}-{i}-1a2b3c4d" for i in range(2))
    answer = await report(telemetry, [first, second, "cmpl-unknown-0"])
    assert answer == {"status": "ok", "notified": 2, "total": 3}
    prefill.reply({})
    await report(telemetry, [first, second])
    await report(telemetry, [first], kv_rank=1)
    await report(telemetry, [second], kv_rank=2)
    await report(telemetry, [second], kv_rank=1, event="something_else")
    assert await settled(lambda: len(decoder.requests)) == 0
    assert [member["in_flight"] for member in (await pd.status())["members"]] == [0, 1]
    await report(telemetry, [second], kv_rank=1)
    assert (await posting).texts == ["decoded"]
    assert decoder.requests[0].json == json.loads(body) | {"cache_salt": SALT}
    assert (await pd.status())["local_prefills"]["no_report"] == 0


async def test_at_the_deadline_it_decodes_anyway(gated, prefiller, caplog):
    prefiller.answer = lambda request: request.reply({})
    pd, _ = await gated("--handoff-timeout", 0.05)
    assert (await pd.post()).texts == ["decoded"]
    assert (await pd.status())["local_prefills"]["no_report"] == 1
    assert "LMCACHE_REQUEST_TELEMETRY_ENDPOINT" in caplog.text


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"event": "e", "world_size": 0}'])
async def test_a_bad_report_is_a_400(gated, body):
    _, telemetry = await gated()
    assert "this is not a report" in (await telemetry.post(body, TELEMETRY)).error


async def test_a_waiting_client_is_told_of_a_stop(gated, prefiller, decoder):
    prefiller.answer = lambda request: request.reply({})
    pd, _ = await gated()
    posting = pd.posting()
    await prefiller.next_request()
    await pd.until_status(lambda status: status["members"][0]["in_flight"] == 0)
    await pd.stop()
    assert (await posting).error == "the proxy is shutting down"
    assert decoder.requests == []
