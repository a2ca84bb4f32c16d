"""The msgpack messages of registration and step sync. docs/wire.md describes them.

The original Ascend messages are the required part. Everything we add is optional, and an
optional key that we cannot read is ignored, so that old and new peers can share a cluster.
"""

import functools
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, TypeVar

import msgpack
import msgspec

from registry.address import Address

VERSION = 1
MAX_MESSAGE_BYTES = 64 * 1024
MAX_DP_SIZE = 4096
MAX_GROUP_NODES = 200
MAX_GROUP_NAME = 200
_LONGEST_REASON = 1000

# An original PD proxy sends work to the author of any "D" message, whatever else it says.
# So "I am here, but not ready" and "I am leaving" have types of their own.
_STANDBY = "STANDBY"
_GOODBYE = "GOODBYE"
_ROSTER = "GROUP"

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Role(StrEnum):
    PREFILL = "P"
    DECODE = "D"
    RANK = "DP"


class NodeCommand(StrEnum):
    """From a PD proxy to a DP proxy."""

    DRAIN = "DRAIN"
    RESUME = "RESUME"


@dataclass(frozen=True, slots=True)
class RankReport:
    address: str
    state: str
    kv_address: str = ""
    dp_size: int = 1


@dataclass(frozen=True, slots=True)
class LinkOffer:
    port: int
    version: int


@dataclass(frozen=True, slots=True)
class GroupOffer:
    name: str
    port: int  # where the group's other nodes can dial this one


class LoadReport(msgspec.Struct, omit_defaults=True):
    ceiling: _Count | None = None  # the tokens at which it is nearly full
    by_sender: dict[str, tuple[_Count, _Count]] = {}  # requests, and their tokens
    # These are for people.
    reason: str = ""
    busy_steps: _Count = 0
    idle_steps: _Count = 0
    idle_requests: _Count = 0


@dataclass(frozen=True, slots=True)
class Heartbeat:
    role: Role
    http_address: Address
    zmq_address: str = ""
    incarnation: str = ""
    ready: bool = True
    reason: str = ""
    ranks: tuple[RankReport, ...] = ()
    link: LinkOffer | None = None
    dp_size: int = 1  # ranks behind the HTTP address
    group: GroupOffer | None = None
    drained: bool = False  # by an operator
    # A node whose load has changed is the same node.
    load: dict[str, LoadReport] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, slots=True)
class Goodbye:
    role: Role
    http_address: Address
    incarnation: str = ""


@dataclass(frozen=True, slots=True)
class Step:
    rank: Address
    number: int | None = None


class BadMessage(Exception):
    KINDS = ("malformed", "oversized", "unknown")

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def encode(message: Heartbeat | Goodbye) -> bytes:
    fields: dict[str, Any] = {
        "type": _GOODBYE,
        "role": message.role.value,
        "http_address": str(message.http_address),
        "version": VERSION,
        "incarnation": message.incarnation,
    }
    if isinstance(message, Heartbeat):
        fields |= {
            "type": message.role.value if message.ready else _STANDBY,
            "zmq_address": message.zmq_address,
            "ready": message.ready,
            "reason": message.reason,
            "ranks": [_encode_rank(rank) for rank in message.ranks],
        }
        if message.dp_size > 1:
            fields["dp_size"] = message.dp_size
        if message.link:
            fields["link"] = {"port": message.link.port, "version": message.link.version}
        if message.group:
            fields["group"] = {"name": message.group.name, "port": message.group.port}
        if message.drained:
            fields["drained"] = True
        if message.load:
            with_load = msgpack.packb({**fields, "load": msgspec.to_builtins(message.load)})
            if len(with_load) <= MAX_MESSAGE_BYTES:
                return bytes(with_load)
    return bytes(msgpack.packb(fields))


def decode_registration(frames: list[bytes]) -> Heartbeat | Goodbye:
    fields = _unpack(frames)
    kind = fields.get("type")
    try:
        role = Role(fields.get("role", "") if kind in (_STANDBY, _GOODBYE) else kind or "")
    except ValueError:
        raise BadMessage("unknown", f"no such type or role: {kind!r:.60}") from None
    address, incarnation = _http_address(fields), _optional(fields, "incarnation", "")
    if kind == _GOODBYE:
        return Goodbye(role, address, incarnation)
    no_ranks: list[Any] = []
    return Heartbeat(
        role,
        address,
        zmq_address=_optional(fields, "zmq_address", ""),
        incarnation=incarnation,
        ready=kind != _STANDBY and _optional(fields, "ready", True),
        reason=_optional(fields, "reason", "")[:_LONGEST_REASON],
        ranks=tuple(
            _decode_rank(rank)
            for rank in _optional(fields, "ranks", no_ranks)
            if isinstance(rank, dict)
        ),
        link=_link_offer(fields.get("link")),
        dp_size=_dp_size(fields),
        group=_group_offer(fields.get("group")),
        drained=_optional(fields, "drained", False),
        load=_load(fields.get("load", {})),
    )


def encode_roster(peers: list[Address]) -> bytes:
    """A PD proxy's answer to a node of a group: where the group's other nodes listen."""
    addresses = [peer.authority for peer in peers[:MAX_GROUP_NODES]]
    return bytes(msgpack.packb({"type": _ROSTER, "peers": addresses}))


def encode_command(command: NodeCommand) -> bytes:
    return bytes(msgpack.packb({"type": command.value}))


def decode_answer(frames: list[bytes]) -> NodeCommand | tuple[Address, ...]:
    """A command, or a roster."""
    fields = _unpack(frames)
    if fields.get("type") in list(NodeCommand):
        return NodeCommand(fields["type"])
    if fields.get("type") != _ROSTER:
        raise BadMessage("unknown", f"no such type: {fields.get('type')!r:.60}")
    no_peers: list[Any] = []
    peers = _optional(fields, "peers", no_peers)[:MAX_GROUP_NODES]
    return tuple(_address(str(peer)) for peer in peers)


def decode_step(frames: list[bytes]) -> Step:
    fields = _unpack(frames)
    if fields.get("info") != "notify_step":
        raise BadMessage("unknown", f"info is {fields.get('info')!r:.60}, not 'notify_step'")
    number = fields.get("step")
    return Step(_http_address(fields), number if type(number) is int else None)


def only_frame(frames: list[bytes]) -> bytes:
    if (size := sum(map(len, frames))) > MAX_MESSAGE_BYTES:
        raise BadMessage("oversized", f"{size} bytes, over the limit of {MAX_MESSAGE_BYTES}")
    if len(frames) != 1:
        raise BadMessage("malformed", f"{len(frames)} frames instead of one")
    return frames[0]


def _unpack(frames: list[bytes]) -> dict[str, Any]:
    try:
        fields = msgpack.unpackb(only_frame(frames))
    except (ValueError, TypeError) as error:
        raise BadMessage("malformed", f"not msgpack ({type(error).__name__})") from None
    if not isinstance(fields, dict):
        raise BadMessage("malformed", f"a {type(fields).__name__} instead of a map")
    if not all(isinstance(fields.get(key, ""), str) for key in ("type", "role", "info")):
        raise BadMessage("malformed", "its type is not a string")
    return fields


def _encode_rank(rank: RankReport) -> dict[str, Any]:
    fields: dict[str, Any] = {"address": rank.address, "state": rank.state}
    if rank.kv_address:
        fields["kv_address"] = rank.kv_address
    if rank.dp_size > 1:
        fields["dp_size"] = rank.dp_size
    return fields


def _decode_rank(fields: dict[str, Any]) -> RankReport:
    address, state, kv = (_optional(fields, key, "") for key in ("address", "state", "kv_address"))
    return RankReport(address, state, kv, _dp_size(fields))


def _dp_size(fields: dict[str, Any]) -> int:
    size = _optional(fields, "dp_size", 1)
    return int(size) if 1 <= size <= MAX_DP_SIZE else 1


def _link_offer(offer: object) -> LinkOffer | None:
    if isinstance(offer, dict) and 0 < (port := _optional(offer, "port", 0)) < 65536:
        return LinkOffer(int(port), _optional(offer, "version", 0))
    return None


def _group_offer(offer: object) -> GroupOffer | None:
    if isinstance(offer, dict) and 0 < (port := _optional(offer, "port", 0)) < 65536:
        name = _optional(offer, "name", "")
        return GroupOffer(name, int(port)) if 0 < len(name) <= MAX_GROUP_NAME else None
    return None


def _load(report: object) -> dict[str, LoadReport]:
    try:
        return msgspec.convert(report, dict[str, LoadReport])
    except msgspec.ValidationError:
        return {}


def _http_address(fields: dict[str, Any]) -> Address:
    return _address(_optional(fields, "http_address", ""))


@functools.lru_cache(maxsize=1024)  # a rank sends the same one at every step
def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise BadMessage("malformed", f"bad address: {error}") from None


def _optional(fields: dict[str, Any], key: str, default: T) -> T:
    value = fields.get(key)
    return value if isinstance(value, type(default)) else default
