"""One tenant's limits on open requests, and on requests and tokens a minute. No I/O."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.http.messages import Headers

CONCURRENT, REQUESTS, TOKENS = "concurrent", "requests", "tokens"
_MINUTE = 60.0


class BucketLevel(msgspec.Struct):
    """A bucket at one moment."""

    size: Annotated[int, msgspec.Meta(gt=0)]
    level: float


class Bucket:
    """Holds one minute's worth, and refills evenly. A long reply can leave it in debt."""

    def __init__(self, per_minute: int, now: float) -> None:
        self.size = per_minute
        self._level, self._at = float(per_minute), now

    def resize(self, per_minute: int, now: float) -> None:
        """What has been used stays used, but a smaller bucket takes no longer to leave its debt."""
        level = self.level(now)
        same_debt = min(0.0, level) * per_minute / self.size
        self._level, self.size = max(level + per_minute - self.size, same_debt), per_minute

    def level(self, now: float) -> float:
        now = max(now, self._at)  # a caller may have read the clock before the last one did
        refill = (now - self._at) * self.size / _MINUTE
        self._level, self._at = min(self.size, self._level + refill), now
        return self._level

    def take(self, amount: float, now: float) -> None:
        self._level = self.level(now) - amount

    def wait_for(self, amount: float, now: float) -> float:
        """Return the seconds until it has that much, or else is full."""
        return max(0.0, min(amount, self.size) - self.level(now)) * _MINUTE / self.size


class MetLimit(NamedTuple):
    """A limit that a request has met."""

    limit: str
    why: str
    wait: float


class Limits:
    """Decides whether a tenant's next request may begin."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a request has begun, and has taken from a bucket."""
        self._on_change = on_change
        self.open_requests = 0
        self.refusals = dict.fromkeys((CONCURRENT, REQUESTS, TOKENS), 0)
        self._most_open: float = math.inf
        self._buckets: dict[str, Bucket] = {}

    def configure(self, settings: TenantSettings, now: float) -> None:
        self._most_open = settings.max_concurrent or math.inf
        rates = {REQUESTS: settings.requests_per_minute, TOKENS: settings.tokens_per_minute}
        for name, rate in rates.items():
            if not rate:
                self._buckets.pop(name, None)
            else:
                self._buckets.setdefault(name, Bucket(rate, now)).resize(rate, now)

    def levels(self, now: float) -> dict[str, BucketLevel]:
        return {name: BucketLevel(one.size, one.level(now)) for name, one in self._buckets.items()}

    def restore(self, levels: dict[str, BucketLevel], then: float) -> None:
        """Call this before `configure`. The buckets have been refilling since `then`."""
        for name in levels.keys() & {REQUESTS, TOKENS}:
            bucket = self._buckets[name] = Bucket(levels[name].size, then)
            bucket.take(bucket.size - levels[name].level, then)

    def begin(self, tokens: int, now: float) -> MetLimit | None:
        """Count a request with about so many prompt tokens. One that is refused takes nothing."""
        if refusal := self._refusal(tokens, now):
            self.refusals[refusal.limit] += 1
            return refusal
        self.open_requests += 1
        for name, bucket in self._buckets.items():
            bucket.take(tokens if name == TOKENS else 1, now)
        if self._buckets:
            self._on_change()
        return None

    def end(self, more_tokens: int, now: float) -> None:
        """`more_tokens` is how many it has used beyond those given to `begin`."""
        self.open_requests -= 1
        if bucket := self._buckets.get(TOKENS):
            bucket.take(more_tokens, now)

    def headers(self, now: float) -> Headers:
        """These are the headers of OpenAI's API."""
        headers = []
        for name, bucket in self._buckets.items():
            unit, left = name.encode(), max(0, int(bucket.level(now)))
            headers += [
                (b"x-ratelimit-limit-" + unit, b"%d" % bucket.size),
                (b"x-ratelimit-remaining-" + unit, b"%d" % left),
                (b"x-ratelimit-reset-" + unit, b"%.3fs" % bucket.wait_for(math.inf, now)),
            ]
        return headers

    def _refusal(self, tokens: int, now: float) -> MetLimit | None:
        refusal = None
        for name, bucket in self._buckets.items():
            wait = bucket.wait_for(max(1, tokens) if name == TOKENS else 1, now)
            if wait > (refusal.wait if refusal else 0):
                refusal = MetLimit(name, f"{bucket.size} {name} a minute", wait)
        if not refusal and self.open_requests >= self._most_open:
            return MetLimit(CONCURRENT, f"{self._most_open} open requests", 1)
        return refusal
