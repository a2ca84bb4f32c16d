"""The reports that the nodes of a group send each other. docs/wire.md describes them.

Each report has the sender's whole state, so a lost report never has to be sent again.
"""

import functools
from typing import Annotated

import msgspec

from registry.messages import VERSION, decode_with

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


class PeerState(msgspec.Struct, frozen=True):
    """Who a node is, and whether it can serve. The field names are wire keys."""

    group: str
    nodes: int
    http_address: str
    port: Annotated[int, msgspec.Meta(gt=0, lt=65536)]
    incarnation: str
    fault: str = ""  # why its own ranks cannot step, or that it does not hear every node
    draining: bool = False  # the node is exiting, or an operator has taken it out of service
    drained: bool = False  # the node takes no new requests, and has none open


class Report(msgspec.Struct):
    """One message from a node to its peers. The field names are wire keys."""

    node: PeerState
    progress: Progress
    sequence: int  # rises with each report
    leaving: bool = False
    version: int = VERSION


encode = msgspec.msgpack.Encoder().encode
decode = functools.partial(decode_with, msgspec.msgpack.Decoder(Report))
