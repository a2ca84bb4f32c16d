"""Tenants in `lockstep status`."""

from lockstep_cli.operate.text import duration
from tests.system.views import many_tenants


def rows_of(result):
    return [" ".join(line.split()) for line in result.out.splitlines()]


async def test_requests_refusals_tokens_and_suspensions(pd_with_tenants, lockstep):
    rows = rows_of(await lockstep("status", pd_with_tenants.url))
    first = rows.index("chat high 1 1 0 0 -")
    assert rows[first + 1] == "batch low 2.5 1 1 1 concurrent 1"
    assert "chat simulated 1 3 0 5 -" in rows
    assert "since start 0 retries, 0 resumes, 1 suspension" in rows


async def test_first_tokens_by_tenant_and_the_keys_of_a_rotation(pd_in_a_rotation, lockstep):
    pd = pd_in_a_rotation
    await pd.send_both()
    times = {one["name"]: one["first_token_ms"]["p50"] for one in (await pd.status())["tenants"]}
    assert times["batch"] >= 290
    assert times["chat"] != times["batch"]
    rows = rows_of(await lockstep("status", pd.url))
    first = rows.index("tenant first token, p50 p99")
    assert rows[first + 1 : first + 3] == [
        f"{name} {duration(times[name])} {duration(times[name])}" for name in ("chat", "batch")
    ]
    old, new, after = rows[rows.index("tenant key requests last used") + 1 :][:3]
    assert (old[:11], old[-4:], new, after) == ("chat old 1 ", " ago", "chat new 0 never", "")
    metric = 'lockstep_tenant_time_to_first_token_seconds_bucket{le="0.25",tenant="batch"} 0.0'
    assert metric in (await pd.get("/metrics")).body.decode()


async def test_without_tenants_nothing_is_said_of_them(rig, lockstep):
    out = (await lockstep("status", (await rig.pd()).url)).out
    assert not [word for word in ("Tenants", "suspension", "usage") if word in out]


async def test_a_thousand_are_folded_and_a_stuck_log_is_told(rig, lockstep, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    proxy = await rig.mock()
    proxy.pages["/status"] = await (await rig.pd()).status() | many_tenants.status()
    rows = rows_of(await lockstep("status", proxy.address))
    assert [row[2:] for row in rows if row.startswith("! ")] == many_tenants.NOTICES
    assert [row.split()[0] for row in rows if row.endswith("tokens 1")] == many_tenants.BUSIEST
    assert f"{many_tenants.REST}; --all shows them" in rows
    assert " ".join(["team-999 3 more models", *many_tenants.MORE_MODELS]) in rows
    assert len(rows) < 40
    rows = rows_of(await lockstep("status", proxy.address, "--all"))
    assert sum(row.endswith("tokens 1") for row in rows) == 1000
    assert "team-999 m1 1 1,000 500 100 ~7" in rows


async def test_a_busy_log_is_not_taken_for_a_stuck_one(rig, lockstep):
    proxy = await rig.mock()
    busy = {"usage_log": {"unwritten": 500}}
    proxy.pages["/status"] = {"serving": True, "members": []} | busy
    assert "usage log" not in (await lockstep("status", proxy.address)).out
