"""Keys that expire unless they are renewed. No I/O: the caller passes in the time."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class ExpiryTable(Generic[K]):
    """Tracks which keys have been renewed within the last `duration` seconds."""

    def __init__(self, duration: float) -> None:
        self.duration = duration
        # All keys last equally long and a renewal moves its key last, so the soonest is first.
        self._expiries: dict[K, float] = {}

    def renew(self, key: K, now: float) -> None:
        self.release(key)
        self._expiries[key] = now + self.duration

    def release(self, key: K) -> None:
        self._expiries.pop(key, None)

    def expire(self, now: float) -> list[K]:
        """Remove and return the keys that have expired."""
        expired = [key for key, expiry in self._expiries.items() if expiry <= now]
        for key in expired:
            self.release(key)
        return expired

    def next_expiry(self, now: float) -> float:
        """The earliest time at which a key can expire, even one that is added after `now`."""
        return next(iter(self._expiries.values()), now + self.duration)
