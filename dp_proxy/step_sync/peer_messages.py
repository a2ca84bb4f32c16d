"""What the nodes of a group tell each other. docs/wire.md describes it.

Each message is the sender's whole state, so none that is lost needs sending again.
"""

from typing import Annotated

import msgspec

from dp_proxy.step_sync.progress import Progress
from registry.messages import VERSION, BadMessage, only_frame


class PeerState(msgspec.Struct, frozen=True):
    group: str
    nodes: int
    http_address: str
    port: Annotated[int, msgspec.Meta(gt=0, lt=65536)]
    incarnation: str
    fault: str = ""  # why its own ranks cannot step, or that it does not hear every node
    draining: bool = False
    drained: bool = False  # it takes no requests, and has none open


class Report(msgspec.Struct):
    node: PeerState
    progress: Progress
    leaving: bool = False
    version: int = VERSION
    sequence: int = 0  # rises with each report; 0 from a node that does not count them


encode = msgspec.msgpack.Encoder().encode
_DECODER = msgspec.msgpack.Decoder(Report)


def decode(frames: list[bytes]) -> Report:
    try:
        return _DECODER.decode(only_frame(frames))
    except (ValueError, RecursionError) as error:
        raise BadMessage("malformed", str(error)) from None
