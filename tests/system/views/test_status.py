import asyncio
import json
import signal
import sys

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.waiting import until
from tests.system.views import large_cluster
from tests.system.views.large_cluster import FULL, OUT, SLOW, WELL


async def test_the_tree_has_groups_nodes_and_ranks_with_their_load(pd, lockstep):
    reader, writer = await pd.connect(b'{"prompt": "a b c", "max_tokens": 9999, "stream": true}')
    await reader.readuntil(b"data: ")
    await pd.until_status(
        lambda status: any(r["in_flight"] for m in status["members"] for r in m.get("ranks", ()))
    )
    result = await lockstep("status", pd.url)
    writer.close()

    assert result.status == 0
    assert f"Front door {pd.address}  serving" in result.out
    names = ["prefillers", pd.prefiller.address, "decoders", "group blue"]
    assert sorted(names, key=result.out.index) == names
    indents = {
        line.partition("── ")[2].split(" ")[0]: line.find("──") for line in result.out.splitlines()
    }
    for node in pd.nodes:
        for rank in node.ranks:
            assert indents["group"] < indents[node.address] < indents[rank.address]
    ranks = [rank for node in pd.nodes for rank in node.ranks]
    assert sorted(result.row(node.address)[1:3] for node in pd.nodes) == [["up", "0"], ["up", "1"]]
    assert sorted(result.row(rank.address)[2] for rank in ranks) == ["0", "0", "0", "1"]


async def test_latency_is_shown_once_there_is_some(pd, lockstep):
    assert "first token" not in (await lockstep("status", pd.url)).out
    await pd.post({"prompt": "a", "max_tokens": 40, "stream": True})
    await pd.until_status(lambda status: status["recent"]["per_token_ms"])
    result = await lockstep("status", pd.url)
    for words in ("first token   p50", "per token     p50", "queue", "+ prefill", "+ hand-off"):
        assert words in result.out
    assert result.row(pd.prefiller.address)[-1] == "ms"


async def test_both_proxies_say_why_a_member_is_not_serving(pd, lockstep):
    node = pd.nodes[0]
    await (dead := node.ranks[1]).stop()
    status = await pd.until_status(
        lambda status: sum(member["state"] == "standby" for member in status["members"]) == 2
    )
    front = await lockstep("status", "--url", pd.address)
    assert f"{pd.address}  not serving: no decode engine" in front.out
    assert "! 2 decoders not serving" in front.out
    assert front.row(node.address)[1] == "standby"
    [reason] = [m["reason"] for m in status["members"] if m["address"] == node.address]
    assert any(line.strip("│ ") == reason for line in front.out.splitlines())

    own = await lockstep("status", node.address)
    assert f"DP proxy {node.address}  not serving" in own.out
    assert [own.row(rank.address)[1] for rank in node.ranks] == ["up", "down"]
    assert f"! 1 rank not serving: {dead.address} (down)" in own.out


async def test_a_members_text_is_shown_as_text(pd_with_a_hostile_member, lockstep):
    out = (await lockstep("status", pd_with_a_hostile_member.url)).out
    assert r"[bold]a[/oops] :smile: <img src=x onerror=alert(1)> \x1b[2J\x9b\u202e\nz" in out
    assert "group [red]<b>g" in out
    assert "[/]<i>r" in out
    assert out.replace("\n", "").isprintable()


async def test_a_large_cluster_fits_a_screen_and_its_trouble_comes_first(
    rig, lockstep, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "80")
    proxy = await rig.mock()
    proxy.pages["/status"] = large_cluster.status()
    result = await lockstep("status", proxy.address)
    lines = result.out.splitlines()
    assert [line[2:] for line in lines if line.startswith("! ")] == large_cluster.FINDINGS
    assert len(lines) < 36
    assert result.row(SLOW)[1:3] == ["up,", "slow"]
    assert result.row("node-90:8203")[1] == "down"
    assert result.row("node-100:8201")[1:3] == ["up,", "full"]
    assert sorted([FULL, SLOW, OUT], key=result.out.rindex) == [OUT, SLOW, FULL]
    assert "116 more, all up" in result.out
    assert WELL not in result.out
    assert (await lockstep("status", proxy.address, "--all")).row("node-120:8207")[1] == "up"


async def test_json_and_the_variables(rig, lockstep, monkeypatch):
    engine = await rig.mock()
    pd = await rig.pd("--api-key", "client", "--admin-key", "secret", "--decode", engine.address)
    monkeypatch.setenv("LOCKSTEP_URL", pd.url)
    assert "LOCKSTEP_ADMIN_KEY" in (await lockstep("status", "--json")).error
    monkeypatch.setenv("LOCKSTEP_ADMIN_KEY", "secret")
    [member] = json.loads((await lockstep("status", "--json")).out)["members"]
    assert (member["address"], member["source"]) == (engine.address, "flag")
    assert "answered 401" in (await lockstep("status", "--watch", "--admin-key", "client")).error
    await pd.stop()  # the rig has no key with which to read its books


async def test_errors_take_one_line(rig, lockstep):
    port, stranger = free_port(), await rig.mock()
    refused = (await lockstep("status", f"127.0.0.1:{port}")).error
    assert refused == f"lockstep: error: cannot reach 127.0.0.1:{port}: connection refused"
    assert "answered 404: that is not what" in (await lockstep("status", stranger.address)).error
    stranger.pages["/status"] = {"serving": "yes"}
    assert "answered 200: that is not what" in (await lockstep("status", stranger.address)).error


async def test_watching_survives_an_outage(rig):
    pd, engine = await rig.pd(), await rig.mock()
    async with LocalCluster() as cluster:
        command = (sys.executable, "-m", "lockstep_cli", "status", pd.url, "--watch")
        watches = [cluster.start("tree", command), cluster.start("json", (*command, "--json"))]

        async def until_both_say(words):
            await until(lambda: all(words in one.log.read_text() for one in watches), seconds=30)

        await until_both_say("serving")
        await pd.stop()
        await until_both_say("cannot reach")
        await pd.start("--decode", engine.address)
        await until_both_say(engine.address)
        for watch in watches:
            watch.process.send_signal(signal.SIGINT)
            assert await asyncio.to_thread(watch.process.wait, 10) == 130
        tree, lines = (watch.log.read_text() for watch in watches)
        assert "Traceback" not in tree
        assert {"error" in json.loads(line) for line in lines.splitlines()} == {True, False}
