"""The msgpack messages of registration and step sync. docs/wire.md describes them.

The original Ascend messages are the required part. Everything we add is optional, and unknown keys
are ignored, so that engines and proxies of different releases can share a cluster.
"""

import functools
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, TypeVar

import msgpack
import msgspec

from registry.address import Address

T = TypeVar("T")

VERSION = 1
MAX_MESSAGE_BYTES = 64 * 1024
MAX_DP_SIZE = 4096
MAX_GROUP_NODES = 200
MAX_GROUP_NAME = 200
_LONGEST_REASON = 1000
_MOST_BUILDS = 16

# An original PD proxy sends work to the author of any "D" message, whatever else it says.
# So "I am here, but not ready" and "I am leaving" have types of their own.
_STANDBY = "STANDBY"
_GOODBYE = "GOODBYE"
_PEERS = "GROUP"
_READ_FIRST = ("type", "role", "http_address")
# A heartbeat's other keys are left out while they have their default values.
_ALWAYS_SENT = ("role", "incarnation", "zmq_address", "ready", "reason", "ranks")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_DpSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_DP_SIZE)]
_Port = Annotated[int, msgspec.Meta(gt=0, lt=65536)]


class Role(StrEnum):
    """What the sender of a heartbeat is. A DP proxy registers as a decoder."""

    PREFILL = "P"
    DECODE = "D"
    RANK = "DP"


class NodeCommand(StrEnum):
    """A PD proxy's command that takes a DP proxy out of service, or puts it back."""

    DRAIN = "DRAIN"
    RESUME = "RESUME"


class RankCommand(msgspec.Struct, frozen=True):
    """A command for one rank of a DP proxy whose ranks are independent."""

    command: NodeCommand
    rank: Address


class Build(msgspec.Struct, frozen=True, omit_defaults=True):
    """What decides whether one engine can read another's KV. An empty string is unknown."""

    revision: str = ""  # an operator's label
    version: str = ""  # of the engine
    root: str = ""  # the path or the name from which the model was loaded


class RankReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of a DP proxy's ranks, as its heartbeat lists them."""

    address: str
    state: str
    kv_address: str = ""
    dp_size: _DpSize = 1
    build: str = ""  # the digest of the rank's build
    named_dp_size: int = 0  # if it is named with more ranks than it has


class LinkOffer(msgspec.Struct, frozen=True):
    """Where a DP proxy accepts links, and which version of the link it speaks."""

    port: _Port
    version: int


class GroupOffer(msgspec.Struct, frozen=True):
    """The group that a DP proxy belongs to, and the port at which its peers can dial it."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_GROUP_NAME)]
    port: _Port


class LoadReport(msgspec.Struct, omit_defaults=True):
    """The load on one of a DP proxy's ranks."""

    ceiling: _Count | None = None  # the number of tokens at which the rank is nearly full
    by_sender: dict[str, tuple[_Count, _Count]] = {}  # each sender's open requests and tokens
    # The prompt tokens whose KV the rank has pulled, and those that it has computed, if it says.
    prompt_tokens: tuple[_Count, _Count] | None = None
    # The number of the latest reading of its gauges, and the requests that waited and ran then.
    gauges: tuple[_Count, _Count, _Count] | None = None
    cache_tokens: _Count | None = None  # the size of its prefix cache
    kv_permille: _Count | None = None  # how much of its KV open requests take
    # The remaining fields are only for display.
    reason: str = ""
    busy_steps: _Count = 0
    idle_steps: _Count = 0
    idle_requests: _Count = 0


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A registration: who the sender is, and whether it can serve. Its fields are wire keys."""

    role: Role
    http_address: Address
    zmq_address: str = ""
    incarnation: str = ""
    ready: bool = True
    reason: str = ""
    ranks: tuple[RankReport, ...] = ()
    link: LinkOffer | None = None
    dp_size: _DpSize = 1  # the number of ranks behind the HTTP address
    group: GroupOffer | None = None
    drained: bool = False  # an operator has taken the sender out of service
    deployment: str = ""
    revision: str = ""  # of an engine
    builds: tuple[Build, ...] = ()  # of a DP proxy's ranks that serve
    independent: bool = False  # a DP proxy's ranks share no collective
    # Comparisons ignore the load, so that a change of load does not look like a changed node.
    load: dict[str, LoadReport] = field(default_factory=dict, compare=False)


class Goodbye(msgspec.Struct, frozen=True):
    """The last message of a sender that is exiting."""

    role: Role
    http_address: Address
    incarnation: str = ""


class Step(msgspec.Struct, frozen=True):
    """A rank's announcement that it is about to take a step."""

    rank: Address
    number: int | None = None


class _Announcement(msgspec.Struct):
    info: str = ""
    http_address: str = ""
    step: Any = None


class _Answer(msgspec.Struct):
    type: str = ""
    rank: str | None = None
    peers: list[str] = []


_ANNOUNCEMENT = msgspec.msgpack.Decoder(_Announcement)
_ANSWER = msgspec.msgpack.Decoder(_Answer)
_MAP = msgspec.msgpack.Decoder(dict[str, Any])


class BadMessage(Exception):
    """A message that must be dropped. It is counted under its `kind`, which is one of `KINDS`."""

    KINDS = ("malformed", "oversized", "unknown")

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


_DEFAULTS = msgspec.to_builtins(Heartbeat(Role.RANK, Address("", 0)))


def encode(message: Heartbeat | Goodbye) -> bytes:
    kind = _GOODBYE
    if isinstance(message, Heartbeat):
        kind = message.role.value if message.ready else _STANDBY
    fields = {
        name: value
        for name, value in msgspec.to_builtins(message).items()
        if name in _ALWAYS_SENT or value != _DEFAULTS[name]
    }
    fields |= {"type": kind, "http_address": str(message.http_address), "version": VERSION}
    if len(packed := msgpack.packb(fields)) > MAX_MESSAGE_BYTES and fields.pop("load", None):
        packed = msgpack.packb(fields)
    return bytes(packed)


def decode_registration(frames: list[bytes]) -> Heartbeat | Goodbye:
    fields = decode_with(_MAP, frames)
    kind, said_role, sender = texts = [fields.get(key, "") for key in _READ_FIRST]
    if not all(isinstance(text, str) for text in texts):
        raise BadMessage("malformed", "its type, role or address is not a string")
    try:
        role = Role(said_role if kind in (_STANDBY, _GOODBYE) else kind)
    except ValueError:
        raise BadMessage("unknown", f"no such type or role: {kind!r:.60}") from None
    address = _address(sender)
    fields |= {"role": role, "http_address": address, "load": _load(fields.get("load", {}))}
    try:
        said = msgspec.convert(fields, Heartbeat)
    except msgspec.ValidationError as error:
        raise BadMessage("malformed", str(error)) from None
    if kind == _GOODBYE:
        return Goodbye(role, address, said.incarnation)
    reason, builds = said.reason[:_LONGEST_REASON], said.builds[:_MOST_BUILDS]
    return replace(said, ready=said.ready and kind != _STANDBY, reason=reason, builds=builds)


def encode_peers(peers: list[Address]) -> bytes:
    """A PD proxy tells a node where its group's other nodes listen."""
    addresses = [peer.authority for peer in peers[:MAX_GROUP_NODES]]
    return bytes(msgpack.packb({"type": _PEERS, "peers": addresses}))


def encode_command(command: NodeCommand | RankCommand) -> bytes:
    if isinstance(command, RankCommand):
        return bytes(msgpack.packb({"type": command.command.value, "rank": str(command.rank)}))
    return bytes(msgpack.packb({"type": command.value}))


def decode_answer(frames: list[bytes]) -> NodeCommand | RankCommand | tuple[Address, ...]:
    """Decode a PD proxy's answer to a heartbeat, which is a command or a list of peers."""
    said = decode_with(_ANSWER, frames)
    if said.type in list(NodeCommand):
        command = NodeCommand(said.type)
        return command if said.rank is None else RankCommand(command, _address(said.rank))
    if said.type != _PEERS:
        raise BadMessage("unknown", f"no such type: {said.type!r:.60}")
    return tuple(map(_address, said.peers[:MAX_GROUP_NODES]))


def decode_step(frames: list[bytes]) -> Step:
    said = decode_with(_ANNOUNCEMENT, frames)
    if said.info != "notify_step":
        raise BadMessage("unknown", f"info is {said.info!r:.60}, not 'notify_step'")
    return Step(_address(said.http_address), said.step if type(said.step) is int else None)


def decode_with(decoder: msgspec.msgpack.Decoder[T], frames: list[bytes]) -> T:
    try:
        return decoder.decode(only_frame(frames))
    except (ValueError, RecursionError) as error:
        raise BadMessage("malformed", str(error)) from None


def only_frame(frames: list[bytes]) -> bytes:
    if (size := sum(map(len, frames))) > MAX_MESSAGE_BYTES:
        raise BadMessage("oversized", f"{size} bytes, over the limit of {MAX_MESSAGE_BYTES}")
    if len(frames) != 1:
        raise BadMessage("malformed", f"{len(frames)} frames instead of one")
    return frames[0]


def _load(value: object) -> dict[str, LoadReport]:
    """The figures come from engines' metrics, and an absurd one must not cost a node its place."""
    try:
        return msgspec.convert(value, dict[str, LoadReport])
    except msgspec.ValidationError:
        return {}


@functools.lru_cache(maxsize=1024)  # a rank sends the same address at every step
def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise BadMessage("malformed", f"bad address: {error}") from None
