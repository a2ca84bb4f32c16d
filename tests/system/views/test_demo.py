import asyncio
import json
import re
import signal
import sys

from lockstep_cli import traffic
from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.rig import CHAT, COMPLETIONS, Client, bearer
from tests.support.waiting import settled, until


async def test_the_demo_names_its_page_and_a_key_and_its_chats_suspend_its_batch():
    async with LocalCluster() as cluster:
        command = (sys.executable, "-m", "lockstep_cli", "demo", "--traffic", "--port", free_port())
        demo = cluster.start("demo", command, env={"TMPDIR": str(cluster.directory)})
        await until(lambda: cluster.check_running() or "Ctrl-C" in demo.log.read_text(), seconds=40)
        [port] = re.findall(r"page is at http://127.0.0.1:(\d+)/\n", demo.log.read_text())
        door = Client(cluster.http, int(port))
        assert f" status {door.address} --watch" in demo.log.read_text()
        assert b"<title>Lockstep" in (await door.get("/")).body
        [admin_key] = await until(lambda: re.findall(r"which is (\w+)\n", demo.log.read_text()))

        async def status_after_a_suspension():
            status = (await door.ask("GET", "/status", headers=bearer(admin_key))).json
            return status["recovery"]["suspensions"] and status

        status = await until(status_after_a_suspension)
        priorities = {tenant["name"]: tenant["priority"] for tenant in status["tenants"]}
        assert priorities == {"chat": "high", "batch": "low"}
        [(key, body)] = re.findall(
            r"curl .* -H 'Authorization: (.*)' -d '(.*)'", demo.log.read_text()
        )
        body = json.loads(body) | {"max_tokens": 2}
        assert (await door.post(body, CHAT, {"authorization": key})).status == 200
        demo.process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(demo.process.wait, 30) == 0
        assert demo.log.read_text().endswith("\nEvery process has stopped.\n")


async def test_traffic_is_bounded_and_varied_and_outlasts_failures(rig, monkeypatch):
    monkeypatch.setattr(traffic, "_CHATS_PER_SECOND", 1000)
    monkeypatch.setattr(traffic, "_SECONDS_BETWEEN_JOBS", 0.01)
    door = await rig.mock()
    sending = asyncio.create_task(traffic.keep_sending(rig.http, f"http://{door.address}"))
    await until(lambda: len(door.requests) >= 14)
    assert await settled(lambda: len(door.requests)) == 14
    door.answer = lambda request: request.reply(b"", 503)
    for request in door.requests:
        request.cut()
    await until(lambda: sum(request.target == CHAT for request in door.requests) > 100)
    sending.cancel()
    await asyncio.wait([sending])
    assert {request.target for request in door.requests} == {CHAT, COMPLETIONS}
    assert {request.json["stream"] for request in door.requests} == {True, False}
    assert len({request.json["max_tokens"] for request in door.requests}) > 10
