"""What a client process is told to do, and what it reports."""

from enum import StrEnum

import msgspec


class Plan(msgspec.Struct):
    ports: list[int]  # requests go to these in turn
    start: float  # in seconds since 1970, as are the times of a try
    end: float
    arrivals: dict[str, dict[int, float]] = {}  # by tenant, as `mix.arrivals` gives them
    open_requests: dict[str, int] = {}  # by tenant
    storm_connections: int = 0


class Outcome(StrEnum):
    WHOLE = "whole"
    WRONG = "wrong"
    REFUSED = "refused"
    ERROR_INSIDE = "error inside a 200"
    BROKEN = "broken connection"
    LEFT = "client left"


class Try(msgspec.Struct):
    """One HTTP request. A client's retry is a new one."""

    id: str
    tenant: str
    number: int
    kind: str
    sent: float
    first_token: float | None = None
    ended: float = 0
    status: int = 0
    outcome: Outcome = Outcome.LEFT
    is_retried: bool = False
    detail: str = ""


class Tries(msgspec.Struct):
    tries: list[Try]
    storm_refusals: int  # which are too many to list


def headers(one: Try) -> dict[str, str]:
    """The proxy logs a request under its id, and the engines log it under its tag."""
    ids = {"x-request-id": one.id, "x-sim-tag": one.id}
    return {"content-type": "application/json", "authorization": f"Bearer {one.tenant}", **ids}
