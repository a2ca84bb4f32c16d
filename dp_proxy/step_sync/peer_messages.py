"""The reports that the nodes of a group send each other. docs/wire.md describes them.

Each report has the sender's whole state, so a lost report never has to be sent again.
"""

import functools
from typing import Annotated

import msgspec

from dp_proxy.step_sync.progress import Progress
from registry.messages import VERSION, decode_with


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
