"""An HTTP connection goes silent for good, with no reset."""

import asyncio

import aiohttp
import pytest

from engine_sim.faults import Fault
from proxy_core.endpoints.asking import Asker, Unreachable
from proxy_core.relay import http_client
from registry.address import Address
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


async def test_a_pause_does_not_wait_an_hour_for_an_engine_that_vanishes(rig, monkeypatch):
    options = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 1}
    monkeypatch.setattr(http_client, "_KEEP_ALIVE", options)
    monkeypatch.setattr(http_client, "_UNACKNOWLEDGED_MS", 300)
    told = asyncio.Event()

    def hold_the_pause(data):
        if data.startswith(b"POST /pause"):
            relay.hold_requests(True)
            told.set()

    relay = Relay((await rig.sim("prefill")).port, watch=hold_the_pause)
    await relay.listen()
    pd = await rig.pd("--prefill", relay.address, "--decode", (await rig.sim("decode")).address)
    await pd.until_serving()
    pausing = asyncio.create_task(pd.post({}, "/pause"))
    await until(told.is_set)
    await relay.silence_old_connections()
    await until(pausing.done)
    assert f"http://{relay.address}".encode() in pausing.result().body
    assert b"timed out" in pausing.result().body
    relay.close()


@pytest.mark.parametrize("lost_tries", [1, 3])
async def test_a_call_to_an_engine_tries_three_connections(rig, monkeypatch, lost_tries):
    relay, sockets = Relay((await rig.sim("prefill")).port), []
    await relay.listen()

    def lose_the_first(sock):
        sockets.append(sock)
        relay.set_cut(len(sockets) <= lost_tries)

    monkeypatch.setattr(http_client, "CONNECT_TIMEOUT", 0.7)
    monkeypatch.setattr(http_client, "notice_silent_engine", lose_the_first)
    asker = Asker(3600, "")
    asking = asker.get(Address.parse(relay.address), "/health")
    if lost_tries < 3:
        assert (await asking).status == 200
    else:
        with pytest.raises(Unreachable, match=r"did not accept a connection within 2\.1 s"):
            await asking
    await asker.close()
    relay.close()
