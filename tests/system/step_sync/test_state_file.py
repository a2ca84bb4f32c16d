import json

from tests.support.mock_engine import decoded


async def test_the_first_release_s_state_file_opens(rig):
    rank, dp = await rig.mock(decoded), await rig.dp("--dp-size", 1, start=False)
    rig.state_dir.mkdir(exist_ok=True)
    saved = {"version": 1, "ranks": [rank.address], "stepping": False, "drained": True}
    (rig.state_dir / f"dp-proxy-{dp.port}.json").write_text(json.dumps(saved) + "\n")
    await dp.start()
    assert "drained" in (await dp.until_members({rank.address: "up"}))["reason"]


async def test_a_drain_that_could_not_be_saved_is_saved_once_it_can_be(rig):
    rank = await rig.mock(decoded)
    dp = await rig.dp("--rank", rank.address)
    obstacle = rig.state_dir / f"dp-proxy-{dp.port}.tmp"
    obstacle.mkdir(parents=True)
    assert (await dp.ask("POST", "/drain")).json["drained"]
    assert (await dp.status())["state_error"]
    obstacle.rmdir()
    await dp.until_status(lambda status: not status["state_error"])
    await dp.stop()
    await dp.start()
    assert "drained" in (await dp.status())["reason"]
