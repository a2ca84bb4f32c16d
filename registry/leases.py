"""Who has been heard from lately. No I/O: the caller brings the time."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class LeaseTable(Generic[K]):
    def __init__(self, duration: float) -> None:
        self.duration = duration
        # Leases are equally long and a renewal moves to the end, so this is in expiry order.
        self._expiries: dict[K, float] = {}

    def renew(self, key: K, now: float) -> None:
        self.release(key)
        self._expiries[key] = now + self.duration

    def release(self, key: K) -> None:
        self._expiries.pop(key, None)

    def expire(self, now: float) -> list[K]:
        """Remove and return the keys whose lease has run out."""
        expired = [key for key, expiry in self._expiries.items() if expiry <= now]
        for key in expired:
            self.release(key)
        return expired

    def next_expiry(self, now: float) -> float:
        """No lease, held or yet to be granted, runs out before this time."""
        return next(iter(self._expiries.values()), now + self.duration)
