"""Whether the KV of one hand-off can still be trusted, and what became of it. No I/O.

A prefiller keeps KV for a limited time, and then reuses the blocks. A decoder that reads them after
that answers from another prompt, and neither engine reports an error. So:

1. A lease goes through these steps: prefilling, kept, offered to a decoder, ended. An offer that
   reached no decoder can be taken back.
2. It ends once. It is consumed if a decoder has read the KV, and released if we had the KV freed
   early. It is stranded if an engine may keep the blocks until its own timeout.
3. Its time runs from the earliest moment at which the prefill may have ended. That is the last time
   that the prefiller answered us while it was still working. After T seconds of silence, TCP's
   backoff can delay a reply that was already sent by another T. Until then, we count from the start
   of the silence.
4. KV is offered to one decoder only, and not in the last third of its lease.
5. Where decoders renew leases, each step of the rank that has the request extends the lease.
6. If that rank shows that nothing is waiting, it has read the KV.
7. Liveness counts only if we learn of it while the lease holds. A lease that may have run out is
   treated as if it had, and so is one that its prefiller's counts put in doubt.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto

import msgspec

from proxy_core.endpoints.activity import Liveness

_OFFERED_SHARE = 2 / 3
# NIXL renews every sixth of the lease, to two thirds of it.
_RENEWED_SHARE = 2 / 3 - 1 / 6
# Clocks drift, and KV takes a moment to be read.
_TRUSTED_SHARE = 0.97
_LOOKS_PER_LEASE = 12
_SHORTEST_LOOK, _LONGEST_LOOK = 0.02, 2.5


class Terms(msgspec.Struct, frozen=True):
    """How long a prefiller keeps KV, and whether a decoder can extend that."""

    seconds: float = math.inf
    is_renewed: bool = False

    @property
    def look_interval(self) -> float:
        """How often we must look. A request is also given this long to reach a scheduler."""
        return min(max(self.seconds / _LOOKS_PER_LEASE, _SHORTEST_LOOK), _LONGEST_LOOK)


UNLIMITED = Terms()


class Outcome(Enum):
    CONSUMED = auto()
    RELEASED = auto()
    STRANDED = auto()
    VOID = auto()  # no engine ever kept anything


class KvLease:
    """The life of one hand-off's KV. The legs may overlap, so an offer can precede the prefill."""

    def __init__(self) -> None:
        self.terms = UNLIMITED
        self.is_offered = self.is_doubted = False
        self.outcome: Outcome | None = None
        self._sent_at = self._contact_at = math.inf
        # For each silence: since when a reply may have been ready, and until when it may be late.
        self._silences: Sequence[tuple[float, float]] = ()
        self._expires: float | None = None  # known once the prefill has ended

    @property
    def is_prefilling(self) -> bool:
        return self._expires is None and self._sent_at < math.inf

    @property
    def is_kept(self) -> bool:
        return self._expires is not None and self.outcome is None

    @property
    def may_be_kept(self) -> bool:
        """A prefill whose reply we have not seen may have ended all the same."""
        return self.is_prefilling or self.is_kept

    def begin_prefill(self, terms: Terms, now: float) -> None:
        self.terms, self._sent_at, self._contact_at = terms, now, now
        self._silences = ()

    def hear_prefiller(self, answered_at: float, emptied_at: float, now: float) -> None:
        """Record that the prefiller has answered a probe, which moves the lease's start later.

        `emptied_at` is when it was last seen to have finished all its work. If that was after we
        sent our prefill, the lease has already started, and the answer is ignored.
        """
        if self.is_prefilling and answered_at > self._contact_at and emptied_at < self._sent_at:
            silences = *self._silences, (self._contact_at, 2 * now - self._contact_at)
            self._silences = [(since, until) for since, until in silences if until >= now]
            self._contact_at = answered_at

    def end_prefill(self, now: float) -> None:
        self._expires = self.expires(now)
        self._silences = ()

    def correct_terms(self, terms: Terms) -> None:
        """The prefiller's reply has said how long it keeps the KV."""
        if self._expires is not None:
            self._expires += _TRUSTED_SHARE * (terms.seconds - self.terms.seconds)
        self.terms = terms

    def offer(self) -> None:
        self.is_offered = True

    def take_back(self) -> None:
        """The offer has reached no decoder."""
        self.is_offered = False

    def hear_decoder(self, liveness: Liveness, now: float) -> bool:
        """Returns whether it shows that the decoder has read the KV."""
        if not (self.is_kept and self.holds(now)):
            return False
        if self.terms.is_renewed and liveness.stepped_at >= liveness.received_at:
            renewed = liveness.stepped_at + _RENEWED_SHARE * self.terms.seconds
            self._expires = max(self.expires(now), renewed)
        return liveness.nothing_waited_at >= liveness.received_at + self.terms.look_interval

    def note_read(self) -> None:
        """The decoder has read the KV within the lease, so time no longer matters."""
        self._expires = math.inf

    def doubt(self) -> None:
        """The prefiller has shown that the read may have been too late all the same."""
        self._expires, self.is_doubted = -math.inf, True

    def end(self, outcome: Outcome) -> bool:
        """Returns False if it has ended before."""
        is_news, self.outcome = self.outcome is None, self.outcome or outcome
        return is_news

    def holds(self, now: float) -> bool:
        """Say whether output that we get now was made from this request's KV."""
        return self.outcome is Outcome.CONSUMED or now < self.expires(now)

    def last_offer(self, now: float) -> float:
        """Return the time after which a decoder would have too little of the lease left."""
        if self.terms.seconds == math.inf:
            return math.inf
        return self.expires(now) - (_TRUSTED_SHARE - _OFFERED_SHARE) * self.terms.seconds

    def expires(self, now: float) -> float:
        if self._expires is not None:
            return self._expires
        start = self._contact_at
        for since, until in self._silences:
            if until > now:
                start = min(start, since)
        return start + _TRUSTED_SHARE * self.terms.seconds
