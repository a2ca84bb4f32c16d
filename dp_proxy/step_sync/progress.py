"""How far a node has got, as the other nodes of its group are told. docs/wire.md has the keys."""

from typing import Annotated

import msgspec

StepNumber = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Progress(msgspec.Struct, frozen=True):
    """The part of a node's report that its peers' step-sync rules act on."""

    # These four describe the whole group. Each node keeps the highest value that it has heard.
    step: StepNumber = 0  # the newest step
    real: StepNumber = 0  # the newest step that was not an echo
    finished: StepNumber = 0  # the newest step for which an idle request has been answered
    recount: StepNumber = 0  # the step of the latest recount
    # The rest describe the sender's own ranks.
    expected: StepNumber = 0  # the furthest step that their real requests are about to take
    signs_of_life: int = 0  # counts their announcements and their answers to idle requests
    busy: bool = False
    has_empty_rank: bool = False
    missing: tuple[str, ...] = ()  # the ranks that a silent group is waiting for
