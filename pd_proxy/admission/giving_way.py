"""Having our requests give way to those of other workers, as they would to our own."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from pd_proxy.admission.claim import Priority
from pd_proxy.admission.preemption import PROMPTLY, Preemptor, why_of
from pd_proxy.admission.said import Answer, Ask, Cost, Loss, Offer, Speaker
from pd_proxy.admission.seating import Occupant
from proxy_core.endpoints.endpoint import Rank, ranks_of
from proxy_core.endpoints.pool import Pool
from registry import clock

_MOST_OFFERS = 256
# To make the offers we look at every request that has a seat. An old one costs only a round trip.
_OFFERS_LAST = 0.25
_FOR_ANYONE = Priority.LOW + 1


@dataclass(slots=True)
class _Giving:
    """What has become of one ask."""

    ask: Ask
    rank: Rank | None
    occupant: Occupant | None = None  # the latest that we have asked in turn
    asked_at: float = -math.inf
    ended_before: float = math.inf  # how many of our requests had left the rank before it agreed
    has_left: bool | None = None


class GivingWay:
    """One deployment's offers, and its answers to the other workers' asks."""

    def __init__(self, preemptor: Preemptor, decoders: Pool, speaker: Speaker) -> None:
        self._preemptor, self._decoders, self._speaker = preemptor, decoders, speaker
        self._givings: dict[str, dict[int, _Giving]] = {}  # by worker and number
        self._offers: list[Offer] = []
        self._offers_due = -math.inf

    def hear(self, worker: str, asks: list[Ask], now: float) -> None:
        before = self._givings.pop(worker, {})
        if not (asks := [ask for ask in asks if ask.worker == self._speaker.id]):
            return
        ranks = {rank.shared_name: rank for rank in ranks_of(self._decoders.endpoints.values())}
        self._givings[worker] = {
            ask.number: before.get(ask.number) or _Giving(ask, ranks.get(ask.rank)) for ask in asks
        }
        self._serve(now)

    def answers(self, now: float) -> list[Answer]:
        self._serve(now)
        return [
            Answer(worker, number, giving.has_left)
            for worker, givings in self._givings.items()
            for number, giving in givings.items()
            if giving.has_left is not None
        ]

    def offers(self, now: float) -> list[Offer]:
        if now >= self._offers_due:
            self._offers, self._offers_due = self._make_offers(now), now + _OFFERS_LAST
        return self._offers

    def note_new_wait(self) -> None:
        """A request waits elsewhere that did not before, and may need what we have not offered."""
        said, self._offers_due = self._offers, -math.inf
        if {one.rank for one in self.offers(clock.now())} - {one.rank for one in said}:
            self._speaker.hurry()

    def _make_offers(self, now: float) -> list[Offer]:
        losses = defaultdict[tuple[Rank, Cost, int], list[Loss]](list)
        for entry, rank in self._preemptor.with_unused_slots(Priority.HIGH):
            priority = entry.claim.priority
            losses[rank, Cost.NOTHING, priority].append(Loss(Cost.NOTHING, -priority))
        for occupant, loss in self._preemptor.willing(now):
            priority = _FOR_ANYONE if loss.cost is Cost.STALLED else occupant.claim.priority
            losses[occupant.reservation.rank, loss.cost, priority].append(loss)
        # A request that waits inside an engine can use no other rank, so the fullest come first.
        first = sorted(losses, key=lambda key: key[0].seats.when_full - key[0].sequences)
        offers = [
            Offer(key[0].shared_name, key[2], len(losses[key]), min(losses[key]))
            for key in first[:_MOST_OFFERS]
        ]
        return sorted(offers, key=lambda offer: offer.loss)

    def _serve(self, now: float) -> None:
        if not self._givings or self._speaker.is_waking(now):
            return
        for worker, givings in self._givings.items():
            for giving in givings.values():
                if giving.has_left is None:
                    self._serve_one(worker, giving, now)

    def _serve_one(self, worker: str, giving: _Giving, now: float) -> None:
        preemptor, ask, rank, latest = self._preemptor, giving.ask, giving.rank, giving.occupant
        is_pending = latest is not None and preemptor.is_asking(latest)
        if not rank:
            self._answer(giving, False)
        elif giving.ended_before < math.inf:
            # The answer waits for the release, so that the asker hears of both at once.
            if _ended_on(rank) > giving.ended_before:
                self._answer(giving, True)
        elif latest and not preemptor.has(latest, rank):
            self._answer(giving, True)  # it has ended by itself
        elif not self._would_help(ask, rank):
            self._answer(giving, False)
        elif is_pending and now < giving.asked_at + PROMPTLY:
            pass
        elif not ask.is_in_engine and preemptor.free_unused_slot(rank, ask.priority):
            giving.ended_before = _ended_on(rank)
        elif occupant := preemptor.next_on(rank, ask.priority, ask.is_in_engine, now):
            giving.occupant, giving.asked_at = occupant, now
            is_wanted = partial(self._is_wanted, worker, giving, rank)
            # If it declines, the next one is asked when we next speak.
            preemptor.ask(occupant, why_of(occupant, now), is_wanted, self._speaker.hurry)
        elif not is_pending:
            self._answer(giving, False)

    def _is_wanted(self, worker: str, giving: _Giving, rank: Rank) -> bool:
        is_open = giving.ask.number in self._givings.get(worker, ())
        if not is_open or giving.has_left is not None or giving.ended_before < math.inf:
            return False
        if self._speaker.is_waking(clock.now()) or not self._would_help(giving.ask, rank):
            return False
        giving.ended_before = _ended_on(rank)
        return True

    def _would_help(self, ask: Ask, rank: Rank) -> bool:
        """Several workers may ask at once, each for all the seats that a rank lacks."""
        return not ask.is_in_engine or self._preemptor.seating.is_overfull(rank)

    def _answer(self, giving: _Giving, has_left: bool) -> None:
        giving.has_left, giving.occupant, self._offers_due = has_left, None, -math.inf
        self._speaker.hurry()


def _ended_on(rank: Rank) -> int:
    return rank.total_requests - rank.own_requests
