"""A supervisor and its workers, as real processes."""

import asyncio
import json
import os
import re
import signal
import ssl
from collections import Counter

import aiohttp
import psutil
import pytest
import trustme
import zmq

from tests.support.mock_engine import decoded
from tests.support.replies import question, right_text
from tests.support.rig import MESSAGES, bearer
from tests.support.waiting import until
from tests.support.workers import PATIENCE

HELLO = {"prompt": "hello", "max_tokens": 3}


def plain(engine):
    return "--connector", "none", "--decode", engine.address


def served_by(door):
    """Count the lines of requests that each worker has logged."""
    return Counter(re.findall(r"pd-proxy/(\d+): .*/v1/completions", door.log))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def all_right(door, count, **options):
    for _ in range(count):
        assert (await door.post(HELLO, **options)).texts == [right_text("hello", 3)]


async def test_workers_share_ports_members_and_files(rig, processes, tmp_path):
    usage, trace = tmp_path / "usage", tmp_path / "trace"
    prefiller = await rig.sim("prefill")
    door = await processes.pd(
        *("--workers", 3, "--prefill", prefiller.spec, "--usage-log", usage, "--trace-file", trace)
    )
    node = await rig.node(2, pd=door)
    await door.until_decoders_use("link")
    await all_right(door, 9)
    await until(lambda: served_by(door) == {"0": 3, "1": 3, "2": 3})
    for once in ("serving on", f"{prefiller.address} is up", f"{node.address} joined"):
        assert door.log.count(once) == 1

    await until(lambda: usage.read_text().count("\n") == 9)
    usage.rename(tmp_path / "rotated")
    long = {"prompt": "word " * 1000, "max_tokens": 1}
    assert [(await door.post(long)).status for _ in range(3)] == [200] * 3
    workers = door.workers()
    assert await door.stop() == 0
    assert all(map(has_ended, workers))
    assert [json.loads(line)["status"] for line in usage.read_text().splitlines()] == [200] * 3
    hashes = [json.loads(line)["hash_ids"] for line in trace.read_text().splitlines()[9:]]
    assert hashes[0]
    assert hashes == [hashes[0]] * 3


async def test_a_replacement_knows_what_its_siblings_know(rig, processes, tmp_path):
    config, pem, authority = tmp_path / "config", tmp_path / "pem", trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    config.write_text("api-key: first\nworkers: 2")
    flags = ("--config", config, "--ssl-certfile", pem, "--connector", "none")
    door = await processes.pd(*flags, "--lease", 600, start=False)
    door.url, door.tls = f"https://{door.address}", ssl.create_default_context()
    authority.configure_trust(door.tls)
    await door.start()
    # It sends only this one heartbeat.
    engine = await rig.sim("decode")
    await rig.peer(zmq.DEALER, connect=door.register).send(type="D", http_address=engine.address)
    await door.until_serving()

    config.write_text("api-key: second\nworkers: 5")
    assert (await door.ask("POST", "/reload")).json["needs_restart"] == ["workers"]
    await all_right(door, 2, headers=bearer("second"))
    config.write_text("api-key: [")
    pem.write_text("")
    os.killpg(door.process.pid, signal.SIGHUP)
    await until(lambda: "not reloaded" in door.log)
    for worker in door.workers():
        await door.replace(worker)
        await all_right(door, 2, headers=bearer("second"))
    for _ in range(2):
        assert (await door.post(HELLO, headers=bearer("first"))).status == 401
        config_status = (await door.status())["config"]
        assert (config_status["reloads"], bool(config_status["error"])) == (1, True)
    assert door.log.count("not reloaded") == door.log.count("made an admin key") == 1
    assert "first" not in str([one.cmdline() for one in door.workers()])


async def test_connections_do_not_wait_for_a_worker_that_is_frozen_or_dead(rig, processes):
    door = await processes.pd("--workers", 2, *plain(await rig.sim("decode")))
    first, second = door.workers()
    first.suspend()
    await asyncio.gather(*(all_right(door, 1) for _ in range(4)))
    second.suspend()
    waiting = asyncio.gather(*(all_right(door, 1) for _ in range(4)))
    first.kill()
    second.kill()
    await waiting
    assert "was ended by signal 9" in door.log


async def test_ctrl_c_drains_and_a_second_one_stops(rig, processes):
    engine = await rig.mock()
    door = await processes.pd("--workers", 2, *plain(engine))
    posts = [door.posting() for _ in range(2)]
    first, _ = await engine.next_request(), await engine.next_request()
    workers = door.workers()
    os.killpg(door.process.pid, signal.SIGINT)
    await until(lambda: "draining" in door.log)
    first.reply({"choices": [{"text": "a"}]})
    done, [other] = await asyncio.wait(posts, return_when=asyncio.FIRST_COMPLETED)
    assert done.pop().result().status == 200
    assert [(await door.get("/health")).status for _ in range(2)] == [503, 503]
    assert not other.done()
    os.killpg(door.process.pid, signal.SIGINT)
    assert (await other).status == 503
    assert await door.exit_status() == 0
    assert all(map(has_ended, workers))
    assert "takes its place" not in door.log


async def test_a_worker_that_is_signalled_alone_finishes_and_is_replaced(rig, processes):
    engine = await rig.mock()
    door = await processes.pd("--workers", 2, *plain(engine))
    posts = [door.posting() for _ in range(2)]
    requests = [await engine.next_request() for _ in posts]
    (worker := door.workers()[0]).terminate()
    await until(lambda: "draining" in door.log)
    assert [(await door.get("/health")).status for _ in range(2)] == [200, 200]
    for request in requests:
        request.reply({"choices": [{"text": "a"}]})
    assert [(await post).status for post in posts] == [200, 200]
    await until(lambda: ") serves" in door.log, PATIENCE)
    assert has_ended(worker)

    # And no worker outlives its supervisor.
    workers = door.workers()
    door.process.kill()
    await until(lambda: all(map(has_ended, workers)))


async def test_behind_a_balancer_a_draining_door_serves_and_closes_its_port(rig, processes):
    engine = await rig.mock()
    door = await processes.pd("--workers", 2, "--drain-delay", 0.1, *plain(engine))
    post = door.posting()
    request = await engine.next_request()
    door.process.terminate()

    async def is_refused():
        try:
            await door.get("/health")
        except aiohttp.ClientConnectorError as error:
            return isinstance(error.os_error, ConnectionRefusedError)

    await until(is_refused)
    request.reply({"choices": [{"text": "a"}]})
    assert (await post).status == 200
    assert await door.exit_status() == 0


async def test_a_busy_port_is_one_error(rig, processes):
    engine = await rig.mock()
    door = await processes.pd("--workers", 3, "--port", engine.port, start=False)
    door.launch()
    assert await door.exit_status() == 1
    [line] = door.log.splitlines()
    assert f"cannot listen on {engine.address} (--port)" in line


async def test_a_door_stops_if_a_worker_cannot_be_replaced(rig, processes):
    door = await processes.pd("--workers", 2, "--port", 0, start=False)
    door.launch()
    await until(lambda: "serving on" in door.log, PATIENCE)
    first, second = door.workers()
    supervisor = psutil.Process(door.process.pid)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (supervisor.num_fds() - 4,) * 2)
    first.kill()
    assert await door.exit_status() == 1
    assert "error: cannot start worker 0: too many open files" in door.log
    assert has_ended(second)


async def test_engines_see_one_front_doors_probes(rig, processes, tmp_path):
    """Both doors probe at once, and so for the same time."""
    (config := tmp_path / "config").write_text("tenants: {a: {keys: key}, b: {keys: other}}")
    engines = [await rig.mock(decoded), await rig.mock(decoded)]
    for engine in engines:
        engine.pages |= {"/metrics": b"vllm:num_requests_running 0\n"}
    doors = await asyncio.gather(
        *(
            processes.pd(
                "--workers", n, "--probe-interval", 0.4, "--config", config, *plain(engine)
            )
            for n, engine in zip((1, 3), engines, strict=True)
        )
    )
    # Each worker must know whether the engine keeps a tenant's cache apart on this route.
    for door in doors * 3:
        await door.post(question(MESSAGES, "hi", 3), MESSAGES, bearer("key"))
    # A worker that has just started, or is late, may send a probe of its own.
    await until(lambda: engines[1].probes >= 6)
    for engine in engines:
        engine.gets.clear()
        engine.probes = 0
    await until(lambda: engines[0].probes >= 16, seconds=30)
    alone, with_workers = engines
    assert len(with_workers.questions) == len(alone.questions) > 0
    assert with_workers.probes == pytest.approx(alone.probes, rel=0.5)
    assert len(with_workers.gets) == pytest.approx(len(alone.gets), rel=0.5)
