"""How far a node has got, as the other nodes of its group are told. docs/wire.md has the keys."""

from typing import Annotated

import msgspec

StepNumber = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Progress(msgspec.Struct, frozen=True):
    # These are the group's, and each node keeps the highest that it has heard.
    step: StepNumber = 0
    real: StepNumber = 0
    finished: StepNumber = 0
    recount: StepNumber = 0
    # These are about the sender's own ranks.
    expected: StepNumber = 0
    signs_of_life: int = 0
    busy: bool = False
    has_empty_rank: bool = False
    missing: tuple[str, ...] = ()
