"""The keys that the commands read from the answers of a proxy's admin routes."""

from msgspec import Struct


class Draining(Struct):
    """The answer of /instances/drain."""

    empty: bool
    open_requests: int


class Done(Struct):
    """The answer of /instances/add, and also the inner object of an error."""

    message: str


class Refusal(Struct):
    """The body of an error from any route."""

    error: Done
