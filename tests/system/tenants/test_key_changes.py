"""A reload can add, replace and revoke keys, but never opens the door."""

import pytest

from tests.support.mock_engine import decoded
from tests.support.rig import bearer
from tests.system.fleet.parts import plain
from tests.system.tenants.parts import send, tenants


@pytest.fixture
async def base(rig):
    return plain(await rig.mock(decoded))


async def statuses(pd, *keys):
    return [(await send(pd, key)).status for key in keys]


async def test_comments_in_a_key_file_are_no_keys(fleet, base, tmp_path):
    (tmp_path / "keys").write_text("# keys\n#old-key\n  # é\nkey  # the nightly job\nwith#sign\n")
    pd = await fleet(base | {"tenants": {"a": {"key-files": "keys"}}})
    assert await statuses(pd, "key", "with#sign") == [200, 200]
    assert set(await statuses(pd, "# keys", "#old-key", "old-key", "with", "")) == {401}


@pytest.mark.parametrize("emptied", ["", "\n", "#leaked\n"])
async def test_an_emptied_file_revokes_the_last_key_for_good(
    fleet, base, tmp_path, caplog, emptied
):
    (tmp_path / "keys").write_text("leaked")
    pd = await fleet(config := base | {"tenants": {"a": {"key-files": "keys"}}})
    (tmp_path / "keys").write_text(emptied)
    assert (await pd.reload(config)).status == 200
    assert "tenant a has no key" in caplog.text
    for _ in ("after the reload", "after a restart"):
        assert await statuses(pd, "leaked", "", "#leaked") == [401] * 3
        assert [(await pd.post()).status, (await pd.ask("GET", "/status", {})).status] == [401] * 2
        await pd.stop()
        await pd.start()


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        (tenants(a={}), {}, "tenants"),
        (tenants(a={}) | {"api-key": "k"}, {"api-key": "k"}, "tenants"),
        ({"api-key": "k"}, {}, "api-key"),
        ({"admin-key": "admin"}, {}, "admin-key"),
        ({"metrics-key": "reader"}, {}, "metrics-key"),
    ],
)
async def test_a_file_that_has_lost_a_guard_is_refused(fleet, base, before, after, lost):
    pd = await fleet(base | before)
    headers = bearer("admin") if "admin-key" in before else None
    answer = await pd.reload(base | after, headers=headers)
    assert (answer.status, f"`{lost}`" in answer.error) == (400, True)
    assert (await pd.post(b"", "/reload", {})).status == 401


async def test_the_first_key_closes_the_admin_routes_and_others_can_follow(rig, fleet, base):
    pd = await fleet(base)
    await pd.reload(base | {"api-key": "k", "metrics-key": "first"})
    assert (await pd.post(b"", "/reload", {})).status == 401
    assert (rig.state_dir / "admin-key").exists()

    async def readers():
        keys = ("first", "second")
        return [key for key in keys if (await pd.ask("GET", "/metrics", bearer(key))).status == 200]

    assert await readers() == ["first"]
    await pd.reload(base | tenants(a={}) | {"metrics-key": "second"})
    assert (await statuses(pd, "k", "a"), await readers()) == ([401, 200], ["second"])
    await pd.reload(base | tenants(a={"keys": []}))
    assert (await statuses(pd, "a", ""), await readers()) == ([401, 401], [])
