"""Asking other workers' requests to give way to ours. No I/O.

Each worker says which ranks it has requests on that could give way. The worker whose request waits
chooses among those and its own, and says what it asks. So only as many give way as it needs.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pd_proxy.admission.said import Answer, Ask, Cost, Loss, Offer, Speaker
from proxy_core.endpoints.endpoint import Rank

# After this long we ask elsewhere too. Both may then give way, so it is longer than for our own.
_PATIENCE = 1.0
_REST = 0.1


class Choice(NamedTuple):
    """One worker's offer of a seat on a rank."""

    loss: Loss
    worker: str
    rank: Rank


class Asking(NamedTuple):
    ask: Ask
    rank: Rank
    counts_until: float  # as a seat that is about to be free
    is_wanted: Callable[[], bool] | None  # for a request that waits inside the engine


class Offers:
    """What the other workers offer on one deployment's decoders, and what we have asked of them."""

    def __init__(self, speaker: Speaker) -> None:
        self._speaker = speaker
        self._offers: dict[str, list[Offer]] = {}
        self._asks_of_others: dict[str, list[Ask]] = {}
        self._askings: dict[int, Asking] = {}
        # Until when a worker is not asked again for a rank. It may see things differently.
        self._declined: dict[tuple[str, str], float] = {}
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._askings)

    def for_the_queue(self) -> Iterator[Asking]:
        return (one for one in self._askings.values() if not one.ask.is_in_engine)

    def on_their_way(self, priority: int, now: float) -> int:
        """Return how many seats are about to be free for our queue, at this priority."""
        ours = (one for one in self.for_the_queue() if one.ask.priority == priority)
        return sum([now < one.counts_until for one in ours])

    def leaving(self, rank: Rank, now: float) -> int:
        """Return how many requests any worker has asked to leave, for one inside this engine."""
        ours = [one.ask for one in self._askings.values() if now < one.counts_until]
        asks, name = itertools.chain(ours, *self._asks_of_others.values()), rank.shared_name
        return sum([ask.is_in_engine and ask.rank == name for ask in asks])

    def best(
        self, ranks: Iterable[Rank], priority: int, now: float, least: Cost = Cost.NOTHING
    ) -> Choice | None:
        if not self._offers:
            return None
        by_name = {rank.shared_name: rank for rank in ranks}
        ours = (one.ask for one in self._askings.values())
        asks = itertools.chain(ours, *self._asks_of_others.values())
        asked = Counter([(ask.worker, ask.rank) for ask in asks])
        self._declined = {key: until for key, until in self._declined.items() if now < until}
        best = None
        for worker, offers in self._offers.items():
            # Each rank's offers come in the order in which they would be taken up.
            for offer in (one for one in offers if (worker, one.rank) not in self._declined):
                if offer.priority > priority and offer.rank in by_name and offer.loss.cost >= least:
                    asked[worker, offer.rank] -= offer.count
                    if asked[worker, offer.rank] < 0 and not (best and best.loss <= offer.loss):
                        best = Choice(offer.loss, worker, by_name[offer.rank])
        return best

    def ask(
        self, choice: Choice, priority: int, now: float, is_wanted: Callable[[], bool] | None = None
    ) -> None:
        number = next(self._numbers)
        ask = Ask(number, choice.worker, choice.rank.shared_name, priority, is_wanted is not None)
        self._askings[number] = Asking(ask, choice.rank, now + _PATIENCE, is_wanted)
        self._speaker.hurry()

    def withdraw_the_needless(self, waiting: Counter[int]) -> None:
        """`waiting` says how many requests of each priority our queue has."""
        asked = Counter[int]()
        for number, one in reversed(list(self._askings.items())):
            asked[priority := one.ask.priority] += not one.is_wanted
            if not (one.is_wanted() if one.is_wanted else asked[priority] <= waiting[priority]):
                del self._askings[number]
                self._speaker.hurry()

    def note_sent(self, rank: Rank) -> None:
        """Another worker's request may now lack the seat that ours had not taken yet."""
        if rank.sequences > rank.seats.when_full and rank.of_workers.requests:
            self._speaker.hurry()

    def say(self) -> list[Ask]:
        return [one.ask for one in self._askings.values()]

    def hear(
        self, worker: str, offers: list[Offer], asks: list[Ask], answers: list[Answer], now: float
    ) -> list[Asking]:
        """Return the askings for which a request has left."""
        self._offers.pop(worker, None)
        self._asks_of_others.pop(worker, None)
        if offers:
            self._offers[worker] = offers
        if asks:
            self._asks_of_others[worker] = asks
        ours = {one.number: one.has_left for one in answers if one.worker == self._speaker.id}
        answered = [self._askings.pop(number) for number in ours if number in self._askings]
        for one in answered:
            self._speaker.hurry()
            if not ours[one.ask.number]:
                self._declined[worker, one.ask.rank] = now + _REST
        return [one for one in answered if ours[one.ask.number]]

    def forget(self, worker: str) -> None:
        self._askings = {n: one for n, one in self._askings.items() if one.ask.worker != worker}
