import asyncio
import json
import re
import signal
import sys

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.cluster import start_cluster
from tests.support.waiting import until
from tests.system.releases.conftest import release  # noqa: F401
from tests.system.views import large_cluster, mixed_fleet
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
    assert "Deployment" not in result.out
    assert re.search(r"oldest open +[\d.]+ m?s, in decode \(id \w+\)", result.out)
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


async def test_each_deployment_has_its_own_tree_and_each_finding_its_cure(fleet, lockstep):
    result = await lockstep("status", fleet.url)
    summary, big, small = result.out.split("\nDeployment ")
    for problem, cure in (
        ("The latest reload was refused, .* did you mean port", "mend the config file"),
        (f"big: {fleet.decoder.address}: it computes the prompts", "start it with a --kv-transfer"),
        (f"big: prefill {fleet.lost.address} was lost", "look at its process"),
        ("small: Paused, and holding 1 request", r"POST /resume\?deployment=small"),
    ):
        assert re.search(f"^! {problem}[^!]*\n  cure: {cure}", summary, re.M | re.S), problem
    assert "not serving" not in result.out

    assert big.startswith("big  serving")
    assert result.row(fleet.decoder.address)[1:3] == ["up,", "fault"]
    assert "vLLM" not in big
    assert small.startswith("small  paused")
    assert "held by the pause (id held-1)" in small
    assert "prefillers" not in small
    rows = [result.row(engine.address) for engine in fleet.plain]
    assert [(row[1], row[-1]) for row in rows] == [("paused", "0.32.0"), ("paused", "0.35.0")]


async def test_a_pause_hides_no_member_that_has_died(rig, lockstep):
    prefillers = [await rig.sim("prefill") for _ in range(2)]
    pd = await rig.pd(*(f"--prefill={engine.address}" for engine in prefillers))
    node = await rig.dp("--rank", (await rig.sim("decode")).address, pd=pd)
    await pd.until_members({member.address: "up" for member in (*prefillers, node)})
    assert (await pd.post(path="/pause")).status == 200
    await prefillers[0].stop()
    await pd.until_status(
        lambda status: (
            ["paused" in m["reason"] for m in status["members"] if m["state"] != "up"]
            == [False, True, True]
        )
    )
    result = await lockstep("status", pd.url)
    assert [line for line in result.out.splitlines() if line.startswith("! ")][:2] == [
        "! Paused, and holding 0 requests",
        f"! 1 prefiller not serving: {prefillers[0].address} (down)",
    ]
    assert result.row(node.address)[1] == "paused"
    assert "rank not serving" not in (await lockstep("status", node.address)).out


async def test_members_are_compared_within_a_deployment_and_nothing_is_said_twice(rig, lockstep):
    proxy = await rig.mock()
    proxy.pages["/status"] = mixed_fleet.status()
    result = await lockstep("status", proxy.address)
    expected = []
    for where, problem, cure in mixed_fleet.NOTICES:
        expected += [f"! {where}: {problem}" if where else f"! {problem}"]
        expected += [f"  cure: {cure}"] if cure else []
    assert result.out.split("\n\n")[1].splitlines() == expected
    assert result.row(mixed_fleet.SLOW)[-2:] == ["revision", "v2"]
    assert result.row("big-0:8200")[-2:] == ["no", "revision"]
    assert result.row(mixed_fleet.BROKEN_NODE)[-1] == "independent"
    assert "vLLM" not in result.out


async def test_the_proxies_of_an_earlier_release_can_be_read(rig, lockstep, release):  # noqa: F811
    engine = await rig.mock()
    pd = await rig.pd("--decode", engine.address, start=False)
    dp = await rig.dp("--rank", engine.address, start=False)
    for proxy in (pd, dp):
        await release.start(proxy)
        await proxy.until_members({engine.address: "up"})
        result = await lockstep("status", proxy.url)
        assert result.row(engine.address)[1] == "up"
        assert "Deployment" not in result.out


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


async def test_a_check_and_the_status_say_which_routes_can_resume(rig, lockstep):
    pd = (await start_cluster(rig, "nixl", version="0.32")).pd
    able = "/v1/completions, /v1/chat/completions, /v1/responses"
    cure = "start the prefillers, or at least one engine, with --enable-scale-out"
    check = (await lockstep("check", pd.url)).out
    assert f"Streams can be resumed on {able}.\n" in check
    assert f"on /v1/messages, since no engine renders it to token ids.\n    cure: {cure}" in check
    status = (await lockstep("status", pd.url)).out
    assert re.search(rf"resumes +{able}\n *cannot resume +/v1/messages: {cure}", status), status
