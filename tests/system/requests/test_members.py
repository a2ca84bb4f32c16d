import socket

import pytest
import zmq

from lockstep_cli.local_cluster import free_port
from tests.support.mock_engine import decoded, prefilled

pytestmark = pytest.mark.usefixtures("skipping_clock")


def named(flag, engines):
    return [word for engine in engines for word in (flag, engine.address)]


async def test_each_pool_has_its_own_cursor(rig):
    prefillers = [await rig.mock(prefilled) for _ in range(2)]
    decoders = [await rig.mock(decoded) for _ in range(3)]
    pd = await rig.pd(*named("--prefill", prefillers), *named("--decode", decoders))
    await pd.until_members({engine.address: "up" for engine in prefillers + decoders})
    for _ in range(6):
        await pd.post()
    assert [len(engine.requests) for engine in prefillers + decoders] == [3, 3, 2, 2, 2]
    counts = {"status": "ok", "prefill_instances": 2, "decode_instances": 3}
    assert (await pd.get("/healthcheck")).json == counts


async def test_ranks_behind_one_port_are_members_of_their_own(rig):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock(decoded)
    pd = await rig.pd("--prefill", prefiller.address, "--decode", f"{decoder.address},dp=3")
    await pd.until_serving()
    for _ in range(4):
        await pd.post(headers={"X-data-parallel-rank": "9"})
    assert [r.headers["x-data-parallel-rank"] for r in decoder.requests] == ["0", "1", "2", "0"]


async def test_with_no_decoder_there_is_no_prefill(rig):
    prefiller, port = await rig.mock(prefilled), free_port()
    pd = await rig.pd("--prefill", prefiller.address, "--decode", f"127.0.0.1:{port}")
    await pd.until_status(lambda s: "refused" in s["reason"] and "prefill" not in s["reason"])
    for answer in (await pd.post(), await pd.get("/health")):
        assert answer.status == 503
        assert "no decode engine is serving" in answer.error
    assert f"127.0.0.1:{port} is starting" in (await pd.status())["reason"]
    assert prefiller.requests == []
    assert (await pd.get("/live")).status == 200
    await rig.mock(decoded, port)
    await pd.until_serving()
    assert (await pd.post()).texts == ["decoded"]


async def test_a_sick_engine_gets_no_work_until_it_recovers(rig):
    prefiller, well, sick = await rig.mock(prefilled), *[await rig.mock(decoded) for _ in "ab"]
    pd = await rig.pd("--prefill", prefiller.address, *named("--decode", [well, sick]))
    for health, state, requests in ((200, "up", 1), (503, "down", 1), (200, "up", 2)):
        sick.health = health
        await pd.until_members({prefiller.address: "up", well.address: "up", sick.address: state})
        assert [(await pd.post()).status for _ in range(2)] == [200, 200]
        assert len(sick.requests) == requests


async def test_a_failed_connect_is_a_502_and_has_the_engine_probed(rig):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock(decoded)
    flags = ("--prefill", prefiller.address, "--decode", decoder.address)
    pd = await rig.pd(*flags, "--probe-interval", 600, "--outage-grace", 0, "--kv-lease", 2)
    await pd.until_serving()
    await decoder.stop()
    answer = await pd.post()
    assert answer.status == 502
    assert answer.error == "cannot connect to a decoder: connection refused"
    await pd.until_serving(False)


async def test_the_original_dp_proxy_script_registers_and_serves_any_model(rig):
    prefiller, script = await rig.mock(prefilled), await rig.mock(decoded)
    script.health = 404
    pd = await rig.pd("--prefill", prefiller.address)
    dealer = rig.peer(zmq.DEALER, pd.register, identity=f"dp_proxy_{script.address}".encode())
    await dealer.send(type="D", http_address=script.address, zmq_address="127.0.0.1:30006")
    await pd.until_serving()
    assert (await pd.post({"model": "anything", "prompt": "hi"})).texts == ["decoded"]


async def test_a_restarted_member_is_heard_while_its_old_connection_lingers(rig):
    pd = await rig.pd()
    old, new = await rig.mock(), await rig.mock()
    await rig.peer(zmq.DEALER, pd.register, identity=b"x").send(type="P", http_address=old.address)
    await pd.until_members({old.address: "up"})
    await rig.peer(zmq.DEALER, pd.register, identity=b"x").send(type="P", http_address=new.address)
    await pd.until_members({old.address: "up", new.address: "up"})


async def test_a_lease_runs_out_with_no_other_traffic(rig, caplog):
    registered, by_flag = await rig.mock(), await rig.mock()
    pd = await rig.pd("--lease", 0.5, "--decode", by_flag.address)
    dealer = rig.peer(zmq.DEALER, pd.register)
    for engine in (by_flag, registered):
        await dealer.send(type="D", http_address=engine.address)
    await pd.until_status(lambda status: len(status["members"]) == 2)
    await pd.until_members({by_flag.address: "up"})
    assert f"decode {registered.address} joined" in caplog.messages
    assert f"decode {registered.address} left: no heartbeat for 0.5 s" in caplog.messages


async def test_only_the_current_incarnation_can_say_goodbye(rig):
    pd, engine, marker = await rig.pd(), await rig.mock(), await rig.mock()
    dealer = rig.peer(zmq.DEALER, pd.register)
    await dealer.send(type="D", http_address=engine.address, incarnation="new")
    await dealer.send(type="GOODBYE", role="D", http_address=engine.address, incarnation="old")
    await dealer.send(type="P", http_address=marker.address)
    await pd.until_members({engine.address: "up", marker.address: "up"})
    await dealer.send(type="GOODBYE", role="D", http_address=engine.address, incarnation="new")
    await pd.until_members({marker.address: "up"})


async def test_bad_messages_are_counted_barely_logged_and_stop_nothing(rig, caplog):
    pd, engine = await rig.pd(), await rig.mock()
    dealer = rig.peer(zmq.DEALER, pd.register)
    for _ in range(500):
        await dealer.send(b"\xc1")
    await dealer.send(b"x" * 2**21)
    await dealer.send(type="DP", http_address=engine.address)
    await dealer.send(type="P", http_address=engine.address)
    status = await pd.until_members({engine.address: "up"})
    assert status["dropped_messages"] == {"malformed": 500, "oversized": 1, "unknown": 1}
    assert caplog.text.count("dropped a registration") == 3


async def test_models_are_those_of_the_engines(rig):
    assert (await (await rig.pd()).get("/v1/models")).status == 503
    prefiller, decoder = await rig.mock(), await rig.mock()
    prefiller.models, decoder.models = ["base"], ["base", "adapter"]
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await pd.until_serving()
    listing = {"object": "list", "data": [{"id": "base"}, {"id": "adapter"}]}
    assert (await pd.get("/v1/models")).json == listing


async def test_ipv6(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    prefiller, rank = await rig.mock(prefilled, host="::1"), await rig.mock(decoded, host="::1")
    pd = await rig.pd("--host", "::1", "--prefill", prefiller.address)
    pd.url, pd.register = f"http://[::1]:{pd.port}", f"[::1]:{pd.register_port}"
    dp = await rig.dp("--host", "::1", "--rank", rank.address, pd=pd)
    dp.url = f"http://[::1]:{dp.port}"
    await pd.until_serving()
    assert (await pd.post()).texts == ["decoded"]
