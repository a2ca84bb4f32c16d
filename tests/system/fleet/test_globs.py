"""Aliases whose names are globs."""

import pytest

from tests.support.clock import advance
from tests.support.cluster import stat
from tests.system.fleet.parts import ASK, all_up, plain

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def answerers(pd, *names):
    """For each name, return the model that the engine was sent, or the status of the refusal."""
    answers = [await pd.post({"model": name, "input": "a"}, "/v1/embeddings") for name in names]
    return [one.json["sent"] if one.status == 200 else one.status for one in answers]


async def engine_of(rig, *models):
    engine = await rig.mock(lambda request: request.reply({"sent": request.json.get("model")}))
    engine.models = list(models)
    return engine


async def test_an_exact_alias_wins_and_then_the_first_glob(rig):
    engine = await engine_of(rig, "a", "b", "c", "claude-real")
    aliases = "claude-?=b", "claude-*=a", "claude-*=c", "claude-x=c", "m[1m]=b", "n[12]*=c", "z*=no"
    flags = [word for alias in aliases for word in ("--alias", alias)]
    pd = await rig.pd("--connector", "none", "--decode", engine.address, *flags)
    await pd.until_serving()
    assert await answerers(pd, "claude-1", "claude-12", "claude-", "claude-x") == list("baac")
    assert await answerers(pd, "claude-real", "m[1m]", "n[12]-x") == ["claude-real", "b", "c"]
    assert await answerers(pd, "m1", "n1", "Claude-1", "my-claude-1") == [404] * 4
    listed = [card["id"] for card in (await pd.get("/v1/models")).json["data"]]
    assert listed == ["a", "b", "c", "claude-real", "claude-x", "m[1m]"]
    refusal = await pd.post(ASK | {"model": "z" * 1000})
    assert refusal.error == f"`{'z' * 200}` is an alias of `no`, which no engine has."


@pytest.mark.parametrize("order", ["ab", "ba"])
async def test_a_glob_takes_no_name_of_another_deployment(rig, fleet, order):
    wide, real = await engine_of(rig, "m"), await engine_of(rig, "real")
    both = {"a": plain(wide, alias="*=m"), "b": plain(real, alias="short=real")}
    pd = await fleet({"deployments": {name: both[name] for name in order}})
    assert await answerers(pd, "real", "short", "else") == ["real", "real", "m"]
    await real.stop()
    await pd.until_status(lambda status: any(one["state"] != "up" for one in status["members"]))
    assert await answerers(pd, "real", "short", "else") == [503, 503, "m"]
    both["b"]["decode"] = [(await engine_of(rig, "new")).address]
    await pd.reload({"deployments": {name: both[name] for name in order}})
    assert await answerers(pd, "real", "new", "else") == [503, "new", "m"]


async def test_a_glob_takes_no_adapter_that_is_new_or_unloaded(rig, fleet):
    engine = await engine_of(rig, "m")
    pd = await fleet(plain(engine, alias="*=m"))
    engine.models = ["m", "lora"]
    await advance(2)
    assert await answerers(pd, "lora") == ["lora"]
    engine.models = ["m"]
    await advance(2)
    await pd.get("/v1/models")
    assert await answerers(pd, "lora") == [404]


async def test_only_the_first_request_for_a_name_waits_for_the_engines_lists(rig, fleet):
    engine = await engine_of(rig, "m")
    pd = await fleet(plain(engine, alias="*=m"))
    assert await answerers(pd, "claude") == ["m"]
    engine.models = ["m", "claude"]
    await advance(2)
    assert await answerers(pd, "claude") == ["m"]
    await advance(40)
    assert await answerers(pd, "claude") == ["claude"]


async def test_a_glob_waits_for_members_that_are_yet_to_register(rig):
    first, late = [await rig.sim("decode", model=name) for name in ("m", "late")]
    pd = await rig.pd("--connector", "none", "--alias", "*=m")
    await rig.dp("--rank", first.address, pd=pd)
    await all_up(pd, 1)
    early = pd.posting(ASK | {"model": "late"})
    await advance(0.5)
    await rig.dp("--rank", late.address, pd=pd)
    assert ((await early).status, stat([first, late], "requests")) == (200, [0, 1])


async def test_only_the_same_model_stands_in_for_that_of_the_first_glob(rig, fleet):
    a, b, c = [await engine_of(rig, name) for name in ("m", "other", "m")]
    config = {"a": plain(a, alias="x*=m"), "b": plain(b, alias="*=other")}
    pd = await fleet({"deployments": config | {"c": plain(c, alias="xy*=m")}})
    assert await answerers(pd, "x1", "xy1", "z") == ["m", "m", "other"]
    await a.stop()
    await pd.until_status(lambda status: any(one["state"] != "up" for one in status["members"]))
    assert await answerers(pd, "x1", "xy1", "z") == [503, "m", "other"]


async def test_globs_follow_a_reload_and_come_before_any_model(rig, fleet):
    engine = await engine_of(rig, "a", "b")
    pd = await fleet(plain(engine, alias="x*=a", **{"any-model": True}))
    assert await answerers(pd, "x1", "lora") == ["a", "lora"]
    await pd.reload(plain(engine, alias="*=b"))
    assert await answerers(pd, "x1", "lora", "") == ["b", "b", ""]
    assert (await pd.reload(plain(engine, alias="x*=a*"))).status == 400
    await pd.reload(plain(engine))
    assert await answerers(pd, "x1") == [404]
