"""Who keeps a place when a queue is full, or the gate of a pause. No I/O.

1. The lowest priority gives way. Within a priority it is the tenant that has the most places for
   its weight, with its newest request.
2. A request that is committed, or that has had its turn before, never gives way.
3. A new request is let in beyond the size if it is only such requests that keep it from its part.
   So each priority adds at most the size, and each further tenant at most its part of that.
"""

from random import uniform
from typing import Generic, Protocol, TypeVar

from pd_proxy.admission.claim import Claim
from proxy_core.errors import ProxyError
from proxy_core.http.messages import Headers

# OpenAI's SDK gives up at once if it is told to wait for much longer.
_LONGEST_RETRY_AFTER = 60.0
# The OpenAI and Anthropic SDKs both send this.
_RETRY_COUNT = b"x-stainless-retry-count"


class Busy(ProxyError):
    """A request has found no place to wait, or has lost it."""

    def __init__(self, message: str, time_left: float = _LONGEST_RETRY_AFTER) -> None:
        """`time_left` is for how much longer it was willing to wait."""
        super().__init__(429, message)
        self._time_left = min(time_left, _LONGEST_RETRY_AFTER)

    def retry_after(self, request_headers: Headers) -> Headers:
        """An SDK tries only twice more, exactly when it is told. So we spread its tries out."""
        if not (count := dict(request_headers).get(_RETRY_COUNT)):
            return []
        latest = self._time_left / 8 if count == b"0" else self._time_left
        return [(b"retry-after", b"%d" % max(1, uniform(latest / 4, latest)))]


class Waiter(Protocol):
    """A request that has a place."""

    claim: Claim

    @property
    def can_give_way(self) -> bool: ...


W = TypeVar("W", bound=Waiter)


class Places(Generic[W]):
    """The requests that wait in one queue or at one gate, by priority and tenant."""

    def __init__(self) -> None:
        self._taken = 0
        self._by_owner: dict[tuple[int, str], dict[W, None]] = {}  # the oldest first

    def __len__(self) -> int:
        return self._taken

    def add(self, waiter: W) -> None:
        claim = waiter.claim
        self._by_owner.setdefault((claim.priority, claim.tenant), {})[waiter] = None
        self._taken += 1

    def remove(self, waiter: W) -> None:
        """Removing one that has no place is harmless."""
        key = waiter.claim.priority, waiter.claim.tenant
        if waiter in (places := self._by_owner.get(key, {})):
            del places[waiter]
            self._taken -= 1
            if not places:
                del self._by_owner[key]

    def top_priority(self) -> list[list[W]]:
        """Return the requests of each tenant of the highest priority that has any."""
        top = min(self._by_owner, default=(0, ""))[0]
        return [list(places) for key, places in self._by_owner.items() if key[0] == top]

    def to_turn_away_for(self, new: W, size: float) -> W | None:
        """Return the request that must go if this one comes, which may be this one itself."""
        if self._taken < size:
            return None
        claim, owners = new.claim, self._by_owner
        ours = len(owners.get((claim.priority, claim.tenant), ())) + 1
        higher, peers, weights, further_over = 0, 0, claim.weight, []
        for (priority, tenant), places in owners.items():
            weight = next(reversed(places)).claim.weight
            if priority < claim.priority:
                higher += len(places)
            elif priority == claim.priority:
                peers += len(places)
                weights += weight if tenant != claim.tenant else 0
            if (standing := (priority, len(places) / weight)) > (
                claim.priority,
                ours / claim.weight,
            ):
                further_over.append((standing, tenant, places))
        is_kept_out_by_lower = higher + peers < size
        for (priority, _), tenant, places in sorted(further_over, reverse=True):
            if priority == claim.priority and (is_kept_out_by_lower or tenant == claim.tenant):
                continue
            if newest := next((one for one in reversed(places) if one.can_give_way), None):
                return newest
        is_within_its_part = ours <= (size - higher) * claim.weight / weights
        return None if is_kept_out_by_lower or is_within_its_part else new


def to_whom(loser: Waiter, new: Waiter) -> str:
    """Return the end of the loser's message."""
    if loser is new:
        return ""
    is_higher = new.claim.priority < loser.claim.priority
    return f"; it gave way to {'a higher priority' if is_higher else 'a tenant with fewer places'}"
