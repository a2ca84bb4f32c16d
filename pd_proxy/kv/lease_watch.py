"""Watching the engines of open KV leases, and stopping a decode leg whose lease has run out.

Most hand-offs end within a moment, and cost nothing here. Engines are asked only about the others.
"""

import asyncio
import functools
import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from pd_proxy.connectors.base import Connector
from pd_proxy.kv.cache_salts import Salt
from pd_proxy.kv.late_reads import LateReads, Prefilled
from pd_proxy.kv.lease import UNLIMITED, KvLease, Outcome, Terms
from pd_proxy.legs.liveness import DecodeLeg, keep_looking, liveness_of
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError
from proxy_core.tasks import spawn
from registry import clock
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)


class Offer(DecodeLeg, frozen=True):
    """A decode leg, with the salt under which its decoder caches what it reads or computes."""

    salt: Salt


class LeaseRules(NamedTuple):
    """What decides the terms of a lease. A reload changes them only for later hand-offs."""

    connector: Connector
    seconds: float | None  # the operator's figure, if there is one


@functools.lru_cache(maxsize=256)
def _terms(rules: LeaseRules, prefillers_version: str) -> Terms:
    seconds, is_renewed = rules.connector.lease_terms(prefillers_version)
    return Terms(rules.seconds or seconds, is_renewed) if 0 < seconds < math.inf else UNLIMITED


class _Watched(msgspec.Struct):
    rules: LeaseRules
    since: float
    prefiller: Rank | None = None
    offer: Offer | None = None
    prefilled: Prefilled | None = None  # if a decoder could read the KV late, and not notice
    checked_by: str | None = None  # the engine version whose decoders would refuse a late read
    asking: asyncio.Task[ProxyError | None] | None = None  # the prefiller, about a late read
    is_handoff: bool = False  # it is counted on its prefiller, whose drain waits for it

    @property
    def may_read_late(self) -> bool:
        builds = self.offer.decoder.endpoint.builds if self.prefilled and self.offer else ()
        return any(build.version != self.checked_by for build in builds)

    def give_up(self) -> None:
        if self.prefiller and self.is_handoff:
            self.prefiller.stats.count_handoffs(-1)
            self.is_handoff = False


class LeaseWatch:
    """Watches the open leases. Each begins and ends here, so that each outcome is counted."""

    def __init__(self, prober: Prober) -> None:
        self.released = 0
        self.mishaps = ThrottledCounter(log, "stranded", "expired")
        self.shortest = UNLIMITED  # these terms decide how often we look
        self._prober = prober
        self.late_reads = LateReads(prober)
        self._leases: dict[KvLease, _Watched] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def configure(self, rules: LeaseRules) -> None:
        self.shortest = _terms(rules, "")

    def begin(self, rules: LeaseRules) -> KvLease:
        lease = KvLease()
        self._leases[lease] = _Watched(rules, clock.now())
        return lease

    def begin_prefill(self, lease: KvLease, prefiller: Rank) -> None:
        if watched := self._leases.get(lease):
            watched.prefiller, watched.since = prefiller, clock.now()
            lease.begin_prefill(_terms(watched.rules, prefiller.endpoint.version), watched.since)
            if watched.rules.connector.can_read_expired_kv:
                endpoint = prefiller.endpoint
                watched.prefilled = Prefilled(endpoint, endpoint.expiries, watched.since)

    def end_prefill(self, lease: KvLease) -> None:
        if (watched := self._leases.get(lease)) and watched.prefiller:
            lease.end_prefill(now := clock.now())
            if watched.prefilled:
                watched.prefilled.note_reply(now)
            watched.prefiller.stats.count_handoffs(1)
            watched.prefiller.stats.activity.note_prefill()
            watched.is_handoff = True

    def note_reported(self, lease: KvLease, seconds: float, is_checked: bool) -> None:
        """The prefiller's own figure beats ours, and the operator's unless that is shorter."""
        if (watched := self._leases.get(lease)) and watched.prefiller:
            seconds = min(seconds, watched.rules.seconds or math.inf)
            lease.correct_terms(Terms(seconds, lease.terms.is_renewed))
            if seconds < self.shortest.seconds:
                self.shortest = lease.terms
            watched.checked_by = watched.prefiller.endpoint.version if is_checked else None

    def give_up(self, lease: KvLease) -> None:
        """No request needs the KV any more, so its prefiller need not stay for it."""
        if watched := self._leases.get(lease):
            watched.give_up()

    def offer(self, lease: KvLease, offer: Offer) -> None:
        if watched := self._leases.get(lease):
            lease.offer()
            watched.offer, watched.since = offer, clock.now()
            if watched.may_read_late:
                offer.salt.expect(lease, watched.since)

    def rule_out_late_read(self, lease: KvLease) -> None:
        """The decoder that was offered the KV has read it, or never will."""
        if (watched := self._leases.get(lease)) and watched.offer:
            watched.offer.salt.note_safe(lease, clock.now())

    def note_unstreamed_abort(self, prefiller: Rank) -> None:
        self.late_reads.expect_stray_notices(prefiller.endpoint)

    def take_back(self, lease: KvLease) -> None:
        if watched := self._leases.get(lease):
            self.rule_out_late_read(lease)
            lease.take_back()
            watched.offer = None

    async def consume(self, lease: KvLease | None, offer: Offer) -> None:
        """The decoder has output. Raises ProxyError if it may be from another request's KV."""
        if lease and lease.outcome is Outcome.CONSUMED:
            return
        if error := self._doubt(lease, offer, now := clock.now()):
            raise error
        # If the client leaves meanwhile, the lease must still come to its end.
        asking = self._note_read(lease, offer, now) if lease else None
        if asking and (error := await asyncio.shield(asking)):
            raise error

    def _note_read(
        self, lease: KvLease, offer: Offer, now: float
    ) -> asyncio.Task[ProxyError | None] | None:
        """End the lease, at once or when the prefiller has said that it was not read too late."""
        if not (watched := self._leases.get(lease)):
            return None
        prefilled = watched.prefilled if watched.may_read_late else None
        if not (watched.asking or (prefilled and prefilled.is_slow(lease.terms, now))):
            self.end(lease, Outcome.CONSUMED)
        elif prefilled and not watched.asking:
            lease.note_read()
            watched.asking = spawn(self._ask_prefiller(lease, offer, prefilled))
        return watched.asking

    async def _ask_prefiller(
        self, lease: KvLease, offer: Offer, prefilled: Prefilled
    ) -> ProxyError | None:
        if await self.late_reads.casts_doubt(prefilled, lease.terms, offer.salt):
            lease.doubt()
        if not (error := self._doubt(lease, offer, clock.now())):
            self.end(lease, Outcome.CONSUMED)
            return None
        self.end(lease, Outcome.STRANDED, "it may have been read after its lease")
        if not offer.leg.has_ended:
            offer.leg.fail(ProxyError(error.status, str(error), cause=error.cause))
        return error

    def note_stranded(self, why: str) -> None:
        self.mishaps.add("stranded", f"an engine may keep a request's KV for nothing: {why}")

    def note_too_late(self, lease: KvLease) -> None:
        """Count KV that is too old to be offered. Its request is prefilled again."""
        message = f"too little of a {lease.terms.seconds:g} s lease may be left to use its KV"
        self.mishaps.add("expired", message)

    def end(self, lease: KvLease, outcome: Outcome, why: str = "") -> None:
        """End the lease, unless it has ended. `why` is logged if the KV is stranded."""
        if not lease.end(outcome):
            return
        watched = self._leases.pop(lease)
        watched.give_up()
        if watched.offer:
            if outcome is not Outcome.STRANDED:
                watched.offer.salt.note_safe(lease, clock.now())
            watched.offer.salt.retire_if_unread(lease)
        if not watched.rules.connector.kv_lease:
            return
        if outcome is Outcome.RELEASED:
            self.released += 1
        elif outcome is Outcome.STRANDED:
            self.note_stranded(why)

    async def run(self) -> None:
        await keep_looking(lambda: self.shortest.look_interval, self._find_due, self._look)

    def _find_due(self, now: float) -> Iterator[tuple[Endpoint, KvLease]]:
        self.late_reads.look()
        interval = self.shortest.look_interval
        for lease, watched in self._leases.items():
            offer = watched.offer
            if lease.terms.seconds == math.inf or watched.asking:
                continue
            # Closing the leg now keeps the decoder from reading wrong KV into its prefix cache.
            if offer and not (lease.holds(now) and offer.salt.is_sound(now)):
                if not offer.leg.has_ended and (error := self._doubt(lease, offer, now)):
                    offer.leg.fail(error)
            elif now - watched.since < interval / 2:
                continue
            elif lease.is_prefilling and watched.prefiller:
                yield watched.prefiller.endpoint, lease
            elif offer:
                yield offer.decoder.endpoint, lease

    async def _look(self, endpoint: Endpoint, leases: list[KvLease]) -> None:
        offers = {one: o for one in leases if (w := self._leases.get(one)) and (o := w.offer)}
        within = self.shortest.look_interval
        said = await liveness_of(self._prober, endpoint, list(offers.values()), within)
        now = clock.now()
        for lease in leases:
            if not (watched := self._leases.get(lease)):
                continue
            if (prefiller := watched.prefiller) and prefiller.endpoint is endpoint:
                activity = prefiller.stats.activity
                lease.hear_prefiller(activity.answered_at, activity.emptied_at, now)
            # The KV may have gone on to another decoder meanwhile.
            offer = watched.offer
            if offer is None or offer is not offers.get(lease) or offer not in said:
                continue
            if lease.hear_decoder(said[offer], now) and offer.salt.is_sound(now):
                self._note_read(lease, offer, now)

    def _doubt(self, lease: KvLease | None, offer: Offer, now: float) -> ProxyError | None:
        """If the leg's output cannot be trusted, count that and return the reason."""
        if lease and not lease.holds(now):
            error = self._expiry(lease, offer, now)
        elif not offer.salt.is_sound(now):
            what = "another request's KV into its prefix cache after that lease had run out"
            message = f"{offer.decoder.endpoint.label} may have read {what}"
            error = ProxyError(504, message, cause=Cause.STALE)
        else:
            return None
        self.mishaps.add("expired", str(error))
        return error

    def _expiry(self, lease: KvLease, offer: Offer, now: float) -> ProxyError:
        seconds, decoder = lease.terms.seconds, offer.decoder.endpoint.label
        cause = Cause.STALE
        if lease.is_doubted:
            why = "its prefiller has counted an expiry meanwhile"
        elif self._prober.own_freezes.any_since(now - seconds):
            why = "this proxy was held up, and cannot tell when it was read"
        elif lease.is_prefilling:
            why = "the prefiller has been silent"
        elif offer.is_out_of_sight:
            why = "the rank has no metrics that could show when it was read"
        elif lease.terms.is_renewed:
            why, cause = "the rank was not seen to step, which renews it", Cause.STALLED
        else:
            why, cause = "the rank was not seen to have nothing waiting", Cause.STALLED
        message = (
            f"the KV's lease of {seconds:g} s may have run out before {decoder} read it: {why}"
        )
        return ProxyError(504, message, cause=cause)
