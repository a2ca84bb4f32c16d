from tests.chaos.load import WHOLE
from tests.chaos.run import run


async def test_nothing_is_wrong_or_lost():
    faults = [
        ("kill", "node A"),
        ("kill", "named prefiller"),
        ("freeze core", "stock rank 0"),
    ]
    result = await run(seed=1, requests=200, only=faults)
    assert result.problems == []
    assert result.load.outcomes[WHOLE] > 100
    assert result.recovery["resumes"] > 0
    # Otherwise the faults have missed, and the run has shown nothing.
    assert result.overlaps > 0
    assert result.kv["kv_expired"] > 0
