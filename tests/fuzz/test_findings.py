"""The fuzzer's seeds, and the inputs on which it has found a fault."""

from pathlib import Path

import pytest

from tests.fuzz.seeds import SEEDS
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_target_holds(name):
    findings = Path(__file__).with_name("findings").glob(f"{name}-*")
    for data in [*SEEDS[name], *(path.read_bytes() for path in findings)]:
        TARGETS[name](data)
