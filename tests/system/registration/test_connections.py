"""Connections that go silent, hang, are refused or cannot be made, and peers that send too much."""

import asyncio
import socket
import sys
from types import SimpleNamespace

import psutil
import pytest
import zmq

from dp_proxy.step_sync.peer_channel import PeerChannel
from lockstep_cli.local_cluster import LocalCluster, free_port
from registry import sockets
from registry.access import ClusterKey, ZapAuthenticator
from registry.address import Address
from registry.dialler import Dialler
from registry.hosts import Guard, Hosts
from registry.listener import Listener
from tests.support.mock_engine import decoded, prefilled
from tests.support.network import BOTH_WAYS, TO_CLIENT, TO_SERVER, Relay, shorten_timers
from tests.support.rig import Client
from tests.support.waiting import settled, until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc and prlimit")


@pytest.fixture
async def context(monkeypatch):
    shorten_timers(monkeypatch)
    with sockets.new_context() as context:
        yield context


@pytest.fixture
async def dial(context):
    diallers = []

    def dial(port, key=None, kind=zmq.DEALER, make=sockets.pinging_socket):
        def new_socket():
            dialler.attempts += 1
            return make(context, kind)

        changes = []
        dialler = Dialler(new_socket, key, Address("127.0.0.1", port), changed=changes.append)
        dialler.attempts, dialler.changes = 0, changes
        diallers.append(dialler)
        return dialler

    yield dial
    for dialler in diallers:
        dialler.close()


@pytest.fixture
async def router(context):
    sock = context.socket(zmq.ROUTER)
    yield SimpleNamespace(socket=sock, port=sockets.bind(sock, "127.0.0.1", 0))
    sock.close()


@pytest.mark.parametrize("ways", [BOTH_WAYS, TO_SERVER, TO_CLIENT], ids=str)
async def test_a_silent_connection_and_a_handshake_that_hangs_are_replaced(dial, router, ways):
    async with Relay(router.port) as relay:
        dialler = dial(relay.port)
        await until(lambda: dialler.connected)
        relay.silence(ways)
        await until(lambda: len(relay.connections) == 2)
        relay.mend(old_too=False)
        await until(lambda: dialler.changes == [True, False, True])


@linux_only
async def test_a_connect_that_hangs_is_begun_anew(dial):
    # With a full backlog, the kernel ignores further attempts.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address, attempts = full.getsockname(), set()
        with socket.create_connection(address):
            dial(address[1])

            def has_tried_twice():
                ours = psutil.Process().net_connections()
                attempts.update(c.laddr for c in ours if c.status == psutil.CONN_SYN_SENT)
                return len(attempts) > 1

            await until(has_tried_twice)


async def test_silence_is_noticed_behind_a_full_send_buffer(dial, router):
    def with_small_buffer(context, kind):
        sock = sockets.lossless_socket(context, kind)
        sock.setsockopt(zmq.SNDBUF, 65536)
        return sock

    async with Relay(router.port) as relay:
        dialler = dial(relay.port, make=with_small_buffer)
        await until(lambda: dialler.connected)
        relay.silence(new_too=False)
        for _ in range(200):
            dialler.send(bytes(2**17))
        await until(lambda: dialler.changes == [True, False, True])


@pytest.mark.parametrize(("kind", "peer_kind"), [(zmq.DEALER, zmq.ROUTER), (zmq.PUB, zmq.SUB)])
async def test_a_refused_handshake_is_tried_again(context, dial, kind, peer_kind):
    key, port = ClusterKey.derive("a key"), free_port()
    with context.socket(peer_kind) as keyless:
        sockets.bind(keyless, "127.0.0.1", port)
        dialler = dial(port, key, kind)
        await until(lambda: dialler.attempts > 2)
    await until(lambda: free_to_bind(port))
    authenticator = ZapAuthenticator(context, key)
    with context.socket(peer_kind) as keyed:
        authenticator.protect(keyed, Guard(Hosts(), "--port", takes_key=True))
        sockets.bind(keyed, "127.0.0.1", port)
        await until(lambda: dialler.changes == [True])
    authenticator.close()


def free_to_bind(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


async def test_a_member_keeps_its_lease_when_its_connection_goes_half_open(rig, caplog):
    # The lease is five heartbeats, as it is by default.
    pd, rank = await rig.pd("--lease", 5), await rig.mock()
    async with Relay(pd.register_port) as relay:
        behind_relay = SimpleNamespace(register=relay.address)
        dp = await rig.dp("--rank", rank.address, "--heartbeat", 1, pd=behind_relay)
        await pd.until_members({dp.address: "up"})
        relay.silence(new_too=False)
        await dp.ask("POST", "/drain")
        await pd.until_status(lambda status: "drained" in status["members"][0]["reason"])
        assert " left: " not in caplog.text


@linux_only
async def test_every_listener_probes_its_peers_without_their_process(rig):
    pd, ports = await rig.pd(), [free_port()]
    dp = await rig.dp("--group", "g", "--group-nodes", 2, "--group-port", ports[0])
    ports += [pd.register_port, dp.register_port, int(dp.notify.partition(":")[2])]
    writers = [(await asyncio.open_connection("127.0.0.1", port))[1] for port in ports]

    def with_keep_alive_timer():
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in table]
        return {int(row[1].partition(":")[2], 16) for row in rows if row[5].startswith("02:")}

    await until(lambda: with_keep_alive_timer() >= set(ports))
    for writer in writers:
        writer.close()


async def test_a_message_of_many_frames_is_refused_and_too_large_a_frame_is_not_read(rig):
    pd, engine = await rig.pd(), await rig.mock()
    await rig.peer(zmq.DEALER, pd.register).socket.send_multipart([b""] * 10_000)
    large = rig.peer(zmq.DEALER, pd.register)
    await large.send(bytes(5 * 2**20))
    await large.send(type="P", http_address=engine.address)
    status = await pd.until_members({engine.address: "up"})
    assert status["dropped_messages"] == {"malformed": 1, "oversized": 0, "unknown": 0}


async def test_a_flood_cannot_keep_a_reader_for_ever(context):
    with context.socket(zmq.PULL) as pull, context.socket(zmq.PUSH) as push:
        pull.bind("inproc://flood")
        push.connect("inproc://flood")
        heard = []

        def answer_with_another(frames):
            heard.append(frames)
            if len(heard) < 20_000:
                push.send(b"")

        inbox = sockets.Inbox(pull, answer_with_another)
        push.send(b"")
        inbox.drain(everything=True)
        inbox.close()
        assert 1000 < len(heard) < 20_000


@linux_only
async def test_both_proxies_dial_again_after_running_out_of_descriptors(rig):
    prefiller, rank = await rig.mock(prefilled), await rig.mock(decoded)
    link_port, port = free_port(), free_port()
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy("--prefill", prefiller.address)
        async with (
            Relay(pd.register_port) as heartbeats,
            Relay(link_port, "127.0.0.2") as link,
            Relay(port, "127.0.0.2"),
        ):
            flags = ("--port", port, "--advertise", f"127.0.0.2:{port}", "--link-port", link_port)
            behind_relay = SimpleNamespace(register_port=heartbeats.port)
            dp = cluster.dp_proxy(behind_relay, "--rank", rank.address, *flags)
            await cluster.wait_until(pd)
            front_door = Client(cluster.http, pd.port)
            await front_door.until_decoders_use("link")
            for service, relay in ((pd, link), (dp, heartbeats)):
                process, before = psutil.Process(service.process.pid), len(relay.connections)
                limits = process.rlimit(psutil.RLIMIT_NOFILE)
                process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
                relay.cut()
                await until(lambda log=service.log: "cannot dial" in log.read_text())
                process.rlimit(psutil.RLIMIT_NOFILE, limits)
                await until(lambda relay=relay, before=before: len(relay.connections) > before)
                await front_door.until_decoders_use("link")
            await front_door.until_serving()
            assert (await front_door.post()).texts == ["decoded"]
            cluster.check_running()


@pytest.mark.parametrize("failing", [1, 2], ids=["its own", "its monitor's"])
async def test_a_dial_that_fails_half_way_leaves_no_socket(
    context, dial, router, monkeypatch, failing
):
    made, make = [], zmq.Context.socket

    def scarce(context, kind):
        if len(made) + 1 == failing:
            made.append(None)
            raise zmq.ZMQError(24)
        made.append(make(context, kind))
        return made[-1]

    monkeypatch.setattr(zmq.Context, "socket", scarce)
    dialler = dial(router.port)
    await until(lambda: dialler.connected)
    assert await settled(lambda: sum(not sock.closed for sock in made if sock)) == 2


async def send_backlog(port, own_kind, their_kind, messages):
    """If ZeroMQ stopped short of the ping, it would abort the process once we had hung up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    ready = b"\x05READY\x0bSocket-Type" + len(own_kind).to_bytes(4) + own_kind
    async with asyncio.timeout(10):
        writer.write(b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0"))
        await reader.readuntil(their_kind)
        writer.write(bytes([4, len(ready)]) + ready)
        writer.write(b"\x00\x01x" * messages + b"\x04\x07\x04PING\0\0")
        await reader.readuntil(b"PONG")
    writer.transport.abort()


async def test_a_node_reads_on_past_a_backlog_of_reports(context):
    authenticator = ZapAuthenticator(context, None)
    channel = PeerChannel(
        context, authenticator, Guard(Hosts(), "--group-port"), None, "g", "127.0.0.1", 0
    )
    await send_backlog(channel.port, b"PUB", b"SUB", 2000)
    channel.start(print, print)
    await until(lambda: sum(channel.dropped.counts.values()) == 2000)
    channel.close()
    authenticator.close()


async def test_a_proxy_reads_on_past_half_a_minute_of_a_busy_nodes_heartbeats(context):
    authenticator = ZapAuthenticator(context, None)
    guard = Guard(Hosts(), "--register-port")
    listener = Listener(context, authenticator, guard, "127.0.0.1", 0, roles=())
    await send_backlog(listener.port, b"DEALER", b"ROUTER", 300)
    inbox = listener.start(print)
    await until(lambda: sum(listener.dropped.counts.values()) == 300)
    inbox.close()
    authenticator.close()
