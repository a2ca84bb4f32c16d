"""What a supervisor and its workers tell and ask each other."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pd_proxy.admin.reloading import Edition
from pd_proxy.config.configuration import Configuration
from pd_proxy.doors.messages import Worker
from pd_proxy.workers.control import Question
from proxy_core.endpoints.asking import Outcome, Request
from proxy_core.status import ConfigStatus, UsageLogStatus
from registry.address import Address
from registry.hosts import Trust
from registry.messages import Goodbye, Heartbeat
from registry.refusals import Refusal


class Descriptors(NamedTuple):
    """The sockets that a worker inherits, besides that of its `Control`."""

    hub: int
    http: int
    telemetry: int | None


# From the supervisor.


@dataclass(frozen=True, repr=False)
class Start:
    """The first message. A worker reads no flag, variable or config file of its own."""

    me: Worker
    first: Configuration  # its settings that no reload can change are still in effect
    edition: Edition
    config_status: ConfigStatus
    bound: Address
    descriptors: Descriptors
    common_key: bytes
    trace_salt: bytes
    scratch: Path
    is_replacement: bool


@dataclass(frozen=True)
class Registration:
    """A heartbeat or a goodbye that its port has admitted."""

    number: int
    message: Heartbeat | Goodbye
    trust: Trust


class GetReady(Question[None]):
    """It is answered once the worker knows the members that it has been told of."""


@dataclass(frozen=True, repr=False)
class Apply(Question[None]):
    edition: Edition | None
    config_status: ConfigStatus


class Report(NamedTuple):
    member_hosts: list[str]
    is_behind_balancer: bool


@dataclass(frozen=True)
class Check(Question[Report]):
    """It shows whether the worker runs, and tells it what only the supervisor can see."""

    is_behind_balancer: bool
    refused: list[Refusal]
    dropped_messages: dict[str, int]
    usage_log: UsageLogStatus | None


@dataclass(frozen=True)
class Drain(Question[None]):
    is_behind_balancer: bool


class Stop:
    """End the requests that are still open, and exit."""


# From a worker.


@dataclass(frozen=True)
class CannotStart:
    why: str


@dataclass(frozen=True)
class ToMember:
    """A command for the sender of a heartbeat, or its list of peers."""

    number: int  # of the `Registration`
    data: bytes


@dataclass(frozen=True, repr=False)
class Probe(Question[Outcome | None]):
    """With None for an answer, the worker must ask the engine itself."""

    request: Request
    since: float


@dataclass(frozen=True)
class Claim(Question[tuple[object, float]]):
    """For `Findings.claim`."""

    key: Hashable
    since: float


@dataclass(frozen=True)
class Finding:
    key: Hashable
    claimed_at: float
    result: object


class Reload(Question[ConfigStatus]):
    """It is answered once all workers have applied the files."""


@dataclass(frozen=True)
class NewLines:
    file: str  # USAGE_LOG or TRACE_FILE
    lines: list[bytes]


@dataclass(frozen=True)
class LogLine:
    level: int
    text: str


class Signalled:
    """The worker has had a signal to stop."""


class NoMoreConnections(Question[None]):
    """The worker is draining. After the answer, it is handed no connection."""
