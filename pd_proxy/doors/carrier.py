"""What takes a worker's messages to the others: the store, or its supervisor."""

from typing import NamedTuple, Protocol


class Kept(NamedTuple):
    """A worker's latest snapshot."""

    message: bytes
    age: float


class Post(NamedTuple):
    """A signed message, with what a carrier needs to know of it."""

    message: bytes
    to: str
    kept_as: str = ""  # the sender's id, if it is a snapshot


class Hearer(Protocol):
    """From `connect` until `disconnect` it misses no message."""

    def connect(self, kept: list[Kept]) -> None: ...

    def receive(self, message: bytes) -> None:
        """All get the snapshots in one order, their own too."""

    def disconnect(self, why: str) -> None: ...


class Carrier(Protocol):
    """Its methods never wait. What cannot be sent now is dropped."""

    async def run(self, hearer: Hearer) -> None: ...

    def post(self, post: Post) -> None: ...

    def delete(self, worker_id: str) -> None:
        """Stop keeping that worker's snapshot."""

    async def flush(self) -> None:
        """Wait until what has been posted is on its way, but not for long."""
