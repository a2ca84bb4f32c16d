"""The interface and helpers that the reply builders of all routes share."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from engine_sim.api.fields import Refusal
from engine_sim.api.validation import Job
from engine_sim.output import Output, Step

FINGERPRINT = "lockstep-simulated"

Json = dict[str, Any]


class Shape(ABC):
    """Builds the reply to one request, in the form of that request's API."""

    def __init__(self, job: Job, outputs: list[Output]) -> None:
        self._job = job
        self._outputs = outputs

    @abstractmethod
    def whole(self, kv_params: Json | None) -> Json | list[Json]: ...

    def preamble(self) -> bytes:
        """Return the events that are sent before any KV has been loaded."""
        return b""

    @abstractmethod
    def step(self, index: int, step: Step) -> bytes:
        """Return the events, if any, for the newest tokens of the choice at `index`."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes | None:
        """Return the last events of a failed stream, or None to cut the connection instead."""


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


def nulls(*names: str) -> Json:
    return dict.fromkeys(names)
