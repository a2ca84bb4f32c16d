"""The interface and helpers that the reply builders of all routes share."""

from typing import Any, Protocol

import msgspec

from engine_sim.api.validation import Job, Refusal

FINGERPRINT = "lockstep-simulated"

Json = dict[str, Any]


class Shape(Protocol):
    """Builds one API's replies. In each method, `outputs` holds every choice's tokens so far."""

    def whole(self, job: Job, outputs: list[list[int]], kv_params: Json | None) -> Json: ...

    def preamble(self, job: Job) -> bytes:
        """Return the events that are sent before any KV has been loaded."""

    def token(self, job: Job, outputs: list[list[int]], index: int) -> bytes:
        """Return the events for the newest token of the choice at `index`."""

    def closing(self, job: Job, outputs: list[list[int]]) -> bytes: ...

    def failure(self, job: Job, outputs: list[list[int]], refusal: Refusal) -> bytes | None:
        """Return the last events of a failed stream, or None to cut the connection instead."""


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def named_event(name: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


def nulls(*names: str) -> Json:
    return dict.fromkeys(names)
