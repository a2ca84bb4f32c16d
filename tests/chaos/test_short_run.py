import pytest

from tests.chaos.load import DOOR_KILLED, WHOLE
from tests.chaos.run import run
from tests.support.doors import SERVER

TRIES = 3


@pytest.mark.timeout(90 * TRIES)
async def test_nothing_is_wrong_or_lost():
    faults = [
        ("kill", "node A"),
        ("kill", "named prefiller"),
        ("freeze core", "stock rank 0"),
        ("kill", "front door 1"),
        ("reload", "settings"),
        ("reload", "broken file"),
    ]
    if SERVER:
        faults += [("empty", "store"), ("cut off", "front door 2")]
    # A fault can miss: on a busy machine, a node may be killed while it has no stream to lose.
    # Such a run must still be right, but it shows too little, so another one follows.
    for _ in range(TRIES):
        result = await run(seed=1, requests=200, only=faults, has_store=bool(SERVER))
        assert result.problems == []
        assert result.load.outcomes[WHOLE] > 100
        if result.recovery["resumes"] and result.overlaps and result.kv["kv_expired"]:
            break
    assert result.recovery["resumes"] > 0
    assert result.overlaps > 0
    assert result.kv["kv_expired"] > 0


@pytest.mark.timeout(90 * TRIES)
async def test_no_door_serves_the_kv_that_a_killed_one_had_read_late():
    for _ in range(TRIES):
        result = await run(
            seed=1, requests=200, only=[("poison", "HTTP node")], has_tenants=False, has_store=False
        )
        assert result.problems == []
        if result.kv["kv_invalid_reads"]:
            break
    assert result.kv["kv_invalid_reads"] > 0
    assert result.load.outcomes[DOOR_KILLED] > 0
