"""An HTTP connection goes silent for good, with no reset."""

import asyncio

import aiohttp
import pytest

from engine_sim.faults import Fault
from tests.chaos.network import Relay
from tests.support.cluster import start_cluster
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, nothing_is_open
from tests.support.waiting import until


async def test_a_request_that_is_sent_into_a_dead_connection_is_sent_again(rig, monkeypatch):
    monkeypatch.setattr("proxy_core.relay.http_client._UNACKNOWLEDGED_MS", 300)
    relay = Relay((await rig.sim("prefill")).port)
    await relay.listen()
    decoder = await rig.sim("decode")
    pd = await rig.pd("--prefill", relay.address, "--decode", decoder.address)
    await pd.until_serving()
    assert (await pd.post(question(CHAT, "a"), CHAT)).texts == [right_answer(CHAT, "a")]
    await relay.silence_old_connections()
    assert (await pd.post(question(CHAT, "b"), CHAT)).texts == [right_answer(CHAT, "b")]
    relay.close()


async def test_a_client_that_vanishes_ends_its_request(rig, monkeypatch):
    options = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 1}
    monkeypatch.setattr("proxy_core.relay.http_client._KEEP_ALIVE", options)
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=1))
    relay = Relay(cluster.pd.port)
    await relay.listen()
    asking = asyncio.create_task(
        rig.http.post(f"http://{relay.address}{CHAT}", json=question(CHAT, "a"))
    )
    await until(lambda: cluster.decoded("tokens"))
    await relay.silence_old_connections()
    await cluster.pd.until_status(nothing_is_open)
    relay.close()
    with pytest.raises(aiohttp.ClientError):
        await asking
