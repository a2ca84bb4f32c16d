"""How a family's engines answer, and how they refuse."""

from typing import Protocol

from proxy_core.errors import Cause, ProxyError


class RefusalReader(Protocol):
    """Tells a refusal that is about the engine from one that is about the request."""

    def status_of(self, error_event: bytes) -> int:
        """Return the status that an error event's payload stands for."""

    def cause_of(self, status: int, body: bytes) -> Cause: ...

    def ranks_it_has(self, body: bytes) -> int:
        """If the engine has refused the rank that we named, return how many it has, and else 0."""

    def as_error(self, status: int, body: bytes) -> ProxyError:
        """Turn a refusal into an error with its status, message and `param`, for an error event."""
