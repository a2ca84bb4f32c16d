"""What each route's replies have in common."""

from typing import Any, Protocol

import msgspec

from engine_sim.api.validation import Job, Refusal

FINGERPRINT = "lockstep-simulated"

Json = dict[str, Any]


class Shape(Protocol):
    """`outputs` holds each choice's tokens so far."""

    def whole(self, job: Job, outputs: list[list[int]], kv_params: Json | None) -> Json: ...

    def preamble(self, job: Job) -> bytes:
        """The events that go out before any KV has been loaded."""

    def token(self, job: Job, outputs: list[list[int]], index: int) -> bytes:
        """The events for the newest token of the choice with that index."""

    def closing(self, job: Job, outputs: list[list[int]]) -> bytes: ...

    def failure(self, job: Job, outputs: list[list[int]], refusal: Refusal) -> bytes | None:
        """The last events of a failed stream. None cuts the connection."""


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def named_event(name: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


def nulls(*names: str) -> Json:
    return dict.fromkeys(names)
