"""The keys that the commands read from the answers of a proxy's admin routes."""

from msgspec import Struct


class Draining(Struct):
    empty: bool
    open_requests: int


class Done(Struct):
    message: str


class Refusal(Struct):
    error: Done
