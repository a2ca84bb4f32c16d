from tests.chaos.load import WHOLE
from tests.chaos.run import run


async def test_nothing_is_wrong_or_lost():
    faults = [
        ("kill", "linked node"),
        ("kill", "named prefiller"),
        ("kill", "lockstep group"),
        ("freeze", "stock rank 0"),
    ]
    result = await run(seed=1, requests=200, only=faults)
    assert (result.load.complaints, result.tracebacks) == ([], 0)
    assert result.load.outcomes[WHOLE] > 100
    assert result.recovery["resumes"] > 0
