import asyncio
import logging

import httpx
import pytest
import zmq

from lockstep_cli.local_cluster import LocalCluster, free_port
from pd_proxy.discovery import membership as pd_cluster
from proxy_core.link import records
from proxy_core.observe.logs import OneLineFormatter
from proxy_core.server.process import warn_if_unguarded
from registry.access import ClusterKey
from tests.support.clock import skipping
from tests.support.mock_engine import decoded
from tests.support.rig import MESSAGES
from tests.support.waiting import settled, until

KEY = ("--cluster-key", "correct horse")
SECRET = "s3cret-key"


async def members(proxy):
    return [member["address"] for member in (await proxy.status())["members"]]


async def test_clients_need_the_key_and_no_one_else_sees_it(start, prefillers, decoders, caplog):
    pd = await start("--api-key", SECRET)
    for wrong in ("", SECRET, f"Bearer {SECRET}x", f"Basic {SECRET}", "Bearer é"):
        answer = await pd.post(headers={"Authorization": wrong})
        assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert (await pd.post(path=MESSAGES)).json["error"]["type"] == "authentication_error"
    assert [(await pd.post(path="/tokenize")).status, (await pd.get("/v1/models")).status] == [
        401
    ] * 2
    assert [(await pd.get(path)).status for path in ("/health", "/live")] == [200, 200]
    assert not any(engine.requests for engine in prefillers)
    for right in ({"Authorization": f"bearer {SECRET}"}, {"X-Api-Key": SECRET}):
        assert (await pd.post(headers=right)).status == 200
    seen = [request.headers for engine in prefillers + decoders for request in engine.requests]
    assert SECRET not in f"{seen} {caplog.text} {await pd.status()}"


@pytest.mark.parametrize("link", ["auto", "http"])
async def test_a_dp_proxys_key_guards_the_link_too(rig, prefillers, decoders, link):
    flags = ("--prefill", prefillers[0].address, "--engine-api-key", SECRET, "--link", link)
    pd, link_port = await rig.pd(*flags), free_port()
    await rig.dp(
        "--rank", decoders[0].address, "--api-key", SECRET, "--link-port", link_port, pd=pd
    )
    await pd.until_decoders_use("link" if link == "auto" else link)
    assert (await pd.post()).status == 200
    assert not any("authorization" in request.headers for request in decoders[0].requests)

    keyless = rig.peer(zmq.DEALER, f"127.0.0.1:{link_port}")
    await keyless.send(records.encode([records.Open(1, b"/v1/completions", [], 2)]))
    [failure] = records.decode(await keyless.socket.recv_multipart())
    assert failure.status == 401


async def test_only_holders_of_the_cluster_key_get_in(rig, prefillers, decoders):
    pd, link_port = await rig.pd(*KEY), free_port()
    strangers = [await rig.mock(decoded) for _ in range(3)]
    await rig.peer(zmq.DEALER, pd.register).send(type="D", http_address=strangers[0].address)
    await rig.join("decode", strangers[1].address, pd, flags=["--cluster-key", "wrong"])
    await rig.dp("--rank", strangers[2].address, pd=pd)
    await rig.join("prefill", prefillers[0].address, pd, flags=KEY)
    node = await rig.dp("--rank", decoders[0].address, *KEY, "--link-port", link_port, pd=pd)
    await pd.until_serving()
    await pd.until_decoders_use("link")

    plain = rig.peer(zmq.DEALER, f"127.0.0.1:{link_port}")
    opening = records.Open(1, b"/v1/completions", [], 2)
    await plain.send(records.encode([opening, records.Data(1, b"{}")]))
    assert (await pd.post()).texts == ["decoded"]
    assert await settled(lambda: len(decoders[0].requests)) == 1
    assert await members(pd) == [prefillers[0].address, node.address]


async def test_knowing_whom_to_dial_is_not_enough(rig, decoders, caplog):
    pd, (public, secret) = await rig.pd(*KEY), zmq.curve_keypair()
    server = zmq.curve_public(ClusterKey.derive(KEY[1]).server_secret)
    options = {
        zmq.CURVE_SERVERKEY: server,
        zmq.CURVE_PUBLICKEY: public,
        zmq.CURVE_SECRETKEY: secret,
    }
    await rig.peer(zmq.DEALER, pd.register, options=options).send(type="D", http_address="a:1")
    await until(lambda: "does not have our --cluster-key" in caplog.text)
    assert await members(pd) == []


def test_a_passphrase_gives_the_same_keys_in_every_release():
    key = ClusterKey.derive("correct horse\n")
    assert zmq.curve_public(key.server_secret) == b"{zR9<1^1+uyL20rY-I3j:0}j&ufIlCcb-CTlqA$!"
    assert zmq.curve_public(key.client_secret) == b"3!rh}J(Mr%*?F^qU6(DaK75Fsq%Ycx30fdg?!dv="


async def test_a_node_that_got_the_key_first_joins_when_its_front_door_has_it(
    rig, decoders, caplog
):
    pd = await rig.pd()
    await rig.dp("--rank", decoders[0].address, *KEY, pd=pd)
    async with skipping():
        await until(lambda: "agree with its --cluster-key" in caplog.text)
    await pd.stop()
    await pd.start(*KEY)
    await pd.until_decoders_use("link")


async def test_a_keyless_message_cannot_speak_for_a_member_with_the_key(rig, decoders):
    keyless = free_port()
    pd = await rig.pd(*KEY, "--keyless-register-port", keyless)
    node = await rig.dp("--rank", decoders[0].address, *KEY, pd=pd)
    await pd.until_decoders_use("link")
    await rig.peer(zmq.DEALER, f"127.0.0.1:{keyless}").send(type="D", http_address=node.address)
    status = await pd.until_status(lambda status: status["members_turned_away"])
    assert status["members"][0]["transport"] == "link"


async def test_no_key_is_logged_even_at_debug_over_http2():
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy("--api-key", SECRET, "--log-level", "debug")
        await cluster.wait_until(pd, "/live")
        async with httpx.AsyncClient(http1=False, http2=True, trust_env=False) as client:
            headers = {"Authorization": f"Bearer {SECRET}"}
            assert (
                await client.post(pd.url + "/tokenize", json={}, headers=headers)
            ).status_code == 503
        assert "/tokenize" in pd.log.read_text()
        assert SECRET not in pd.log.read_text()


async def test_odd_requests_get_plain_answers(rig):
    pd = await rig.pd()
    upgrade = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
    for start, header, expected in (
        ("GET /v1/models", upgrade + "sec-websocket-key: YQ==", b" 426 "),
        ("POST /v1/completions", "x-request-id: a\x1bb", b"x-request-id: a?b"),
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
        writer.write(f"{start} HTTP/1.1\r\nhost: x\r\n{header}\r\n\r\n".encode())
        assert expected in await reader.readuntil(b"\r\n\r\n")
        writer.close()


@pytest.mark.parametrize(("host", "warnings"), [("127.0.0.1", 0), ("::1", 0), ("0.0.0.0", 1)])
def test_an_unguarded_port_beyond_loopback_is_warned_of(caplog, host, warnings):
    warn_if_unguarded(host, {"--port": "--api-key"})
    assert caplog.text.count("--api-key") == warnings


async def test_registrations_cannot_pile_up(rig, decoders, monkeypatch):
    monkeypatch.setattr(pd_cluster, "MOST_ENDPOINTS", 3)
    monkeypatch.setattr("dp_proxy.node.local_ranks._SPARE_ENTRIES", 2)
    pd, node = await rig.pd(), await rig.dp("--dp-size", 1)
    to_pd, to_node = rig.peer(zmq.DEALER, pd.register), rig.peer(zmq.DEALER, node.register)
    for address in [f"127.0.0.1:{free_port()}" for _ in range(5)]:
        await to_pd.send(type="D", http_address=address)
        await to_node.send(type="DP", http_address=address)
    huge = {"address": address, "state": "up", "dp_size": 4096}
    await to_pd.send(type="P", http_address=address, ranks=[huge] * 20)
    await pd.until_status(lambda status: status["members_turned_away"] == 3)
    await node.until_status(lambda status: address in str(status["members"]))
    assert [len(await members(proxy)) for proxy in (pd, node)] == [3, 3]
    await to_node.send(type="DP", http_address=decoders[0].address)
    await node.until_serving()


def test_text_cannot_start_a_log_line_of_its_own():
    record = logging.makeLogRecord({"msg": "%s", "args": ("a\nERROR b\x1b[2J\u2028é",)})
    assert OneLineFormatter().format(record) == r"a\nERROR b\x1b[2J\u2028é"
