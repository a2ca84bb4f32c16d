"""Globs in a tenant's `models`."""

import pytest

from tests.support.cluster import stat
from tests.system.fleet.parts import plain
from tests.system.tenants.parts import key, log_lines, send, tenants

pytestmark = pytest.mark.usefixtures("skipping_clock")

CLAUDE = {"models": ["claude-*"]}


async def listed(pd, tenant):
    cards = (await pd.ask("GET", "/v1/models", headers=key(tenant))).json["data"]
    return [card["id"] for card in cards]


async def test_a_tenant_uses_the_names_that_match_and_no_others(rig, fleet):
    engines = [await rig.sim("decode", model=name) for name in ("secret", "claude-real")]
    a, b = plain(engines[0]), plain(engines[1], alias=["claude-x=claude-real", "y=claude-real"])
    b["any-model"] = True
    pd = await fleet({"deployments": {"a": a, "b": b}} | tenants(t=CLAUDE))
    assert await listed(pd, "t") == ["claude-real", "claude-x"]
    for name in ("secret", "y", "nonsense", "claude-*"):
        answer = await send(pd, "t", model=name)
        assert answer.status == 404
        assert answer.error.endswith("This cluster has: claude-real, claude-x.")
    for name in ("claude-real", "claude-x", None):
        assert (await send(pd, "t", model=name)).status == 200
    assert stat(engines, "requests") == [0, 3]


async def test_names_that_a_glob_alias_takes_are_counted_under_its_model(rig, fleet, tmp_path):
    config = plain(await rig.sim("decode", model="glm"), alias="claude-*=glm")
    config |= tenants(t=CLAUDE, glm={"models": ["glm"]}, one={"models": ["no", "claude-1"]})
    pd = await fleet(config, "--usage-log", log := tmp_path / "usage")
    for tenant, name in ("t", "claude-7"), ("t", "claude-8"), ("glm", "claude-9"), ("one", None):
        assert (await send(pd, tenant, model=name)).status == 200
    assert [line["model"] for line in await log_lines(log, 4)] == ["glm"] * 4
    assert b"claude-" not in (await pd.get("/metrics")).body
    assert [await listed(pd, name) for name in ("t", "glm", "one")] == [[], ["glm"], ["claude-1"]]
    assert (await send(pd, "t", model="glm")).error == "The model `glm` does not exist."
    assert (await send(pd, "one", model="claude-2")).status == 404
    unnamed = await send(pd, "t", model=None)
    assert (unnamed.status, "Name one that matches: claude-*." in unnamed.error) == (400, True)
    await pd.reload(config | tenants(t={"models": ["g?m"]}))
    answers = [await send(pd, "t", model=name) for name in ("claude-7", "glm", None)]
    assert [answer.status for answer in answers] == [404, 200, 200]
