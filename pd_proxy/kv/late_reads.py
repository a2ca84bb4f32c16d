"""Asking a prefiller whether KV was read after its lease, whatever our own reckoning says.

A NIXL prefiller counts the leases that ran out, and the reads that came after that. It does not say
whose they were, and both counts also rise harmlessly. So a rise puts every slow hand-off from that
prefiller in doubt, and a request that is in doubt is only computed again.

A decoder also notifies the prefiller when we abort a request that is not streamed, even if it has
read the KV. Once any worker has done that, late reads count only if a lease has run out as well.
"""

from weakref import WeakKeyDictionary, WeakSet

import msgspec

from pd_proxy.kv.cache_salts import Salt
from pd_proxy.kv.lease import Terms
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.prober import Prober
from proxy_core.family.gauges import Expiries
from registry import clock

# No engine's lease is as short as this, so most hand-offs need no look.
_SLOW = 1.0
_TIME_TO_ANSWER = 2.0
_NONE = Expiries(0, 0)


class Prefilled(msgspec.Struct):
    """How things stood when a prefill was sent."""

    prefiller: Endpoint
    before: Expiries | None
    sent_at: float
    replied_at: float = 0

    def note_reply(self, now: float) -> None:
        self.replied_at = now

    def is_slow(self, terms: Terms, now: float) -> bool:
        # The reply itself may have been delayed.
        return now - self.replied_at > min(_SLOW, terms.seconds / 2) or self.may_be_late(terms, now)

    def may_be_late(self, terms: Terms, now: float) -> bool:
        return now - self.sent_at > terms.seconds


class LateReads:
    """Compares a prefiller's counts from before and after a hand-off."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        # The salts under which a prefiller's slow hand-offs are cached, and its counts then.
        self._trusted: WeakKeyDictionary[Endpoint, tuple[set[Salt], Expiries]] = WeakKeyDictionary()
        self.with_stray_notices: WeakSet[Endpoint] = WeakSet()

    def expect_stray_notices(self, prefiller: Endpoint) -> None:
        self.with_stray_notices.add(prefiller)

    async def casts_doubt(self, prefilled: Prefilled, terms: Terms, salt: Salt) -> bool:
        """Call this once the decoder has read the KV. If in doubt, it also gives up the salt."""
        prefiller, before, now = prefilled.prefiller, prefilled.before, clock.now()
        may_be_late = prefilled.may_be_late(terms, now)
        if not (before or may_be_late):
            return False
        if not await self._prober.read_gauges(prefiller, now, _TIME_TO_ANSWER):
            if may_be_late and before:
                salt.spoil()
            return salt.is_spoilt
        before, after = before or _NONE, prefiller.expiries or _NONE
        # An idle prefiller counts a late read only at its next step, but an expiry at once.
        if after != before and (may_be_late or not self._are_stray(prefiller, before, after)):
            salt.retire()
            # Otherwise it is all but surely another lease, so the other open requests go on.
            if may_be_late or after.late_reads != before.late_reads:
                salt.spoil()
            return True
        salts, _ = self._trusted.setdefault(prefiller, (set(), after))
        salts.add(salt)
        return False

    def look(self) -> None:
        """A late read may be counted after we have trusted it. Later requests must not find it."""
        for prefiller, (salts, before) in list(self._trusted.items()):
            now = prefiller.expiries or _NONE
            if now.late_reads != before.late_reads and not self._are_stray(prefiller, before, now):
                del self._trusted[prefiller]
                for salt in salts:
                    salt.retire()

    def _are_stray(self, prefiller: Endpoint, before: Expiries, after: Expiries) -> bool:
        return prefiller in self.with_stray_notices and after.run_out == before.run_out
