"""One tenant's limits on open sequences, and on requests and tokens a minute. No I/O."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import msgspec

from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.errors import OverLimit
from proxy_core.http.messages import Headers

CONCURRENT, REQUESTS, TOKENS = "concurrent", "requests", "tokens"
_MINUTE = 60.0
_HEADERS = {
    name: [f"x-ratelimit-{what}-{name}".encode() for what in ("limit", "remaining", "reset")]
    for name in (REQUESTS, TOKENS)
}


class Bucket(msgspec.Struct):
    """Holds one minute's worth, and refills evenly. A long reply can leave it in debt."""

    size: Annotated[int, msgspec.Meta(gt=0)]
    level: float

    def resize(self, size: int) -> None:
        """What has been used stays used, but a smaller bucket takes no longer to leave its debt."""
        same_debt = min(0.0, self.level) * size / self.size
        self.level, self.size = max(self.level + size - self.size, same_debt), size


class MetLimit(NamedTuple):
    """A limit that a request has met."""

    limit: str
    why: str
    wait: float

    @property
    def retry_after(self) -> int:
        """SDKs ignore a wait of over a minute, or give up at once. So a longer one takes turns."""
        return math.ceil(min(self.wait, _MINUTE))

    def error_for(self, tenant: str) -> OverLimit:
        return OverLimit(f"{tenant} is at its limit of {self.why}")


class Limits:
    """Decides whether a tenant's next request may begin."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a request has begun, and has taken from a bucket."""
        self._on_change = on_change
        self.open_requests = self._open_sequences = 0
        self.refusals = dict.fromkeys((CONCURRENT, REQUESTS, TOKENS), 0)
        self._most_open: float = math.inf
        self._buckets: dict[str, Bucket] = {}
        self._refilled_at = -math.inf

    def configure(self, settings: TenantSettings, now: float) -> None:
        self._most_open = settings.max_concurrent or math.inf
        rates = {REQUESTS: settings.requests_per_minute, TOKENS: settings.tokens_per_minute}
        buckets = self.levels(now)
        for name, rate in rates.items():
            if not rate:
                buckets.pop(name, None)
            else:
                buckets.setdefault(name, Bucket(rate, rate)).resize(rate)

    def levels(self, now: float) -> dict[str, Bucket]:
        """Refill the buckets, and return them."""
        # A caller may have read the clock before the last one did.
        if now > self._refilled_at:
            minutes, self._refilled_at = (now - self._refilled_at) / _MINUTE, now
            for bucket in self._buckets.values():
                level = bucket.level + minutes * bucket.size
                bucket.level = level if level < bucket.size else bucket.size
        return self._buckets

    def restore(self, buckets: dict[str, Bucket], then: float) -> None:
        """Call this before `configure`. The buckets have been refilling since `then`."""
        self._buckets = {name: buckets[name] for name in _HEADERS if name in buckets}
        self._refilled_at = then

    def take_from(self, name: str, amount: float, now: float) -> None:
        """For what other workers have spent."""
        if bucket := self.levels(now).get(name):
            bucket.level = min(bucket.size, bucket.level - amount)

    def begin(self, tokens: int, now: float, sequences: int = 1) -> MetLimit | None:
        """Count a request with about so many prompt tokens. One that is refused takes nothing.

        One free place is enough for all its sequences, so no request is too large ever to begin.
        """
        if self._buckets and (refusal := self._over_rate(tokens, now)):
            return self._refuse(refusal)
        if self._open_sequences >= self._most_open:
            return self._refuse_as_full()
        self.open_requests += 1
        self._open_sequences += sequences
        if self._buckets:
            for name, bucket in self._buckets.items():
                bucket.level -= tokens if name == TOKENS else 1
            self._on_change()
        return None

    def end(self, sequences: int) -> None:
        """The engines have stopped working on a request."""
        self.open_requests -= 1
        self._open_sequences -= sequences

    def charge(self, tokens: int, begun_under: int | None, now: float) -> None:
        """Take the tokens that a request has used beyond those given to `begin`.

        One that began under a higher rate, or none, can empty the bucket but leaves no debt.
        """
        if TOKENS in self._buckets:
            bucket = self.levels(now)[TOKENS]
            level = min(bucket.size, bucket.level - tokens)
            if not begun_under or begun_under > bucket.size:
                level = max(level, min(bucket.level, 0))
            bucket.level = level

    def headers(self, now: float) -> Headers:
        """These are the headers of OpenAI's API."""
        headers = []
        for name, bucket in self.levels(now).items() if self._buckets else ():
            limit, remaining, reset = _HEADERS[name]
            size, level = bucket.size, bucket.level
            headers += [
                (limit, b"%d" % size),
                (remaining, b"%d" % level if level > 0 else b"0"),
                (reset, b"%.3fs" % ((size - level) * _MINUTE / size)),
            ]
        return headers

    def _refuse_as_full(self) -> MetLimit:
        return self._refuse(MetLimit(CONCURRENT, f"{self._most_open} open sequences", 1))

    def _refuse(self, refusal: MetLimit) -> MetLimit:
        self.refusals[refusal.limit] += 1
        return refusal

    def _over_rate(
        self, tokens: int, now: float, spoken_for: Mapping[str, float] = {}
    ) -> MetLimit | None:
        refusal = None
        for name, bucket in self.levels(now).items():
            wanted = (tokens or 1) if name == TOKENS else 1
            if wanted > (level := bucket.level - spoken_for[name] if spoken_for else bucket.level):
                # A prompt that is larger than the bucket waits until that is full.
                wait = (min(wanted, bucket.size) - level) * _MINUTE / bucket.size
                if wait > (refusal.wait if refusal else 0):
                    refusal = MetLimit(name, f"{bucket.size} {name} a minute", wait)
        return refusal
