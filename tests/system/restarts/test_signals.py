"""What a front door with default flags keeps when it is stopped, or killed."""

import json
import signal

import pytest

from tests.support.cluster import stat
from tests.support.replies import question
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, all_up, paused, plain, until_held
from tests.system.tenants.parts import log_lines, send, tenants

SIGNALS = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
FILES = pytest.mark.parametrize("flag", ["--usage-log", "--trace-file"])


def members(*engines):
    return ["--connector", "none", *(f"--decode={engine.address}" for engine in engines)]


@SIGNALS
async def test_members_and_a_pause_are_kept_and_are_plain_to_see(rig, door, how):
    engines = drained, removed, added = [await rig.sim("decode") for _ in range(3)]
    pd = await door(*members(drained, removed))
    for change, engine in zip(("drain", "remove", "add"), engines, strict=True):
        body = {"instances": engine.address, "type": "decode"}
        assert (await pd.post(body, f"/instances/{change}")).json["saved"]
    await pd.until_serving()
    assert (await pd.post(b"", "/pause?mode=keep")).json["saved"]
    await pd.own.restart(how)

    held = pd.posting(ASK)
    status = await until_held(pd, 1)
    assert status["held_out"]["drained"] == [drained.address]
    assert status["held_out"]["removed"] == [removed.address]
    assert (
        f"added {added.address}; drained {drained.address}; removed {removed.address}; "
        "paused with mode=keep, so requests are held until POST /resume\n"
    ) in pd.own.log.read_text()
    assert (await pd.post(b"", "/resume")).status == 200
    assert ((await held).texts, paused(engines)) == (RIGHT, [False] * 3)

    await pd.own.restart(how)
    await pd.until_members({drained.address: "drained", added.address: "up"})
    assert (await pd.post(ASK)).texts == RIGHT


async def test_a_kill_in_the_middle_of_a_pause_leaves_requests_held(rig, door):
    engine = await rig.sim("decode")
    pd = await door(*members(engine))
    await all_up(pd)
    stream = pd.posting(question(COMPLETIONS, "a", 9000, stream=True))
    await until(lambda: stat([engine], "running") == [1])
    pausing = pd.posting(b"", "/pause")
    await until(lambda: paused([engine]) == [True])
    for request in (stream, pausing):
        request.cancel()
    await pd.own.restart(signal.SIGKILL)
    held = pd.posting(ASK)
    await until_held(pd, 1)
    assert "the pause had not finished" in pd.own.log.read_text()
    await pd.post(b"", "/resume")
    assert (await held).texts == RIGHT


@SIGNALS
async def test_limits_and_usage_are_kept(rig, door, tmp_path, how):
    limited = tenants(a={"requests-per-minute": 1}, b={"tokens-per-minute": 2})
    (config := tmp_path / "config").write_text(json.dumps(plain(await rig.sim("decode")) | limited))
    pd = await door("--config", config)
    await all_up(pd)
    assert [(await send(pd, name)).status for name in "ab"] == [200, 200]
    before = [tenant["usage"] for tenant in (await pd.status())["tenants"]]
    ledger = rig.state_dir / f"pd-proxy-{pd.port}.tenants.jsonl"
    await until(lambda: ledger.exists() and ledger.read_text().count("completion_tokens") == 2)
    await pd.own.restart(how)
    status = await all_up(pd)
    assert [tenant["usage"] for tenant in status["tenants"]] == before
    assert [(await send(pd, name)).status for name in "ab"] == [429, 429]


@FILES
@SIGNALS
async def test_lines_that_cannot_be_written_are_kept_for_the_next_start(
    rig, door, tmp_path, flag, how
):
    (log := tmp_path / "lines").symlink_to("/dev/full")
    pd = await door(*members(await rig.sim("decode")), flag, log)
    await all_up(pd)
    for _ in range(15):
        assert (await pd.post(ASK)).status == 200
    spare = rig.state_dir / f"pd-proxy-{pd.port}.{flag[2:]}.unwritten"
    await until(spare.exists)
    kept = await log_lines(spare, 15)
    status = await pd.own.end(how)
    if how is signal.SIGTERM:
        assert status == 1
        assert f"(no space left on device), and are in {spare}" in pd.own.log.read_text()

    log.unlink()
    await pd.own.start()
    assert await pd.own.end() == 0
    assert (await log_lines(log, 15), spare.exists()) == (kept, False)


async def test_lines_that_no_disk_takes_are_printed(rig, door, tmp_path):
    (log := tmp_path / "lines").symlink_to("/dev/full")
    rig.state_dir.write_text("a file in the way")
    pd = await door(*members(await rig.sim("decode")), "--usage-log", log)
    await all_up(pd)
    answer = await pd.post(ASK)
    assert await pd.own.end() == 1
    printed = [json.loads(one) for one in pd.own.log.read_text().splitlines() if one[0] == "{"]
    assert [line["request_id"] for line in printed] == [answer.headers["x-request-id"]]
