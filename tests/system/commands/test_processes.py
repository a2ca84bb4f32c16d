import asyncio
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.replies import right_text
from tests.support.rig import Client
from tests.support.waiting import until


@pytest.fixture
async def cluster():
    async with LocalCluster() as cluster:
        yield cluster


def python(*arguments):
    return [sys.executable, "-m", *map(str, arguments)]


@pytest.mark.parametrize(
    ("module", "flag"),
    [
        ("pd_proxy", "--port"),
        ("pd_proxy", "--register-port"),
        ("dp_proxy", "--register-port"),
        ("dp_proxy", "--notify-port"),
    ],
)
def test_a_busy_port_gets_one_line(module, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = python(module, "--port", 0, "--register-port", 0, flag, port)
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.endswith(f"cannot listen on 127.0.0.1:{port} ({flag}): address already in use")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_stops_both_proxies_cleanly(cluster, stop):
    pd = cluster.pd_proxy("--outage-grace", 0)
    cluster.simulated_prefillers(pd, 1)
    dp = cluster.simulated_node(pd, 2, "--drain-timeout", 0.2)
    await cluster.wait_until(pd)
    client = Client(cluster.http, pd.port)
    assert (await client.post({"prompt": "a", "max_tokens": 2})).texts == [right_text("a", 2)]
    reader, writer = await client.connect(b'{"prompt": "a", "max_tokens": 9999, "stream": true}')
    await reader.readuntil(b"data: ")
    dp.process.send_signal(stop)
    await reader.readuntil(b'data: {"error"')
    await until(lambda: f"decode {dp.address} left: it said goodbye" in pd.log.read_text())
    pd.process.send_signal(stop)
    for proxy in (dp, pd):
        assert await asyncio.to_thread(proxy.process.wait, 10) == 0
        assert "Traceback" not in proxy.log.read_text()
        assert proxy.log.read_text().count("/v1/completions") == 2
    writer.close()


def test_demo_once():
    command = python("lockstep_cli", "demo", "--once")
    result = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert result.returncode == 0, result.stderr
    for words in ("SIMULATED", "ran 12 idle requests", "every answer right", "curl http"):
        assert words in result.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_the_demo_leaves_no_process_behind(cluster, stop):
    if stop == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("only Linux ends a process with its parent")
    demo = cluster.start(
        "demo",
        python("lockstep_cli", "demo", "--port", free_port()),
        env={"TMPDIR": str(cluster.directory)},
    )
    await until(lambda: cluster.check_running() or "Ctrl-C" in demo.log.read_text(), seconds=40)
    children = psutil.Process(demo.process.pid).children(recursive=True)
    assert len(children) == 6
    demo.process.send_signal(stop)
    await until(lambda: not any(map(is_alive, children)))
    assert await asyncio.to_thread(demo.process.wait, 10) == (0 if stop == signal.SIGINT else -stop)


async def test_the_simulator_alone(cluster):
    port = free_port()
    flags = ("--stock", "--prefillers", 0, "--ranks", 1, "--rank-port", port)
    sim = cluster.start("sim", python("lockstep_cli", "sim", *flags), port)
    await cluster.wait_until(sim)
    answer = await Client(cluster.http, port).post({"prompt": "a", "max_tokens": 2})
    assert answer.texts == [right_text("a", 2)]
    assert "SIMULATED" in sim.log.read_text()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
