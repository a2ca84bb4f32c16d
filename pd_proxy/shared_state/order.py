"""Tenants' shares, priority and pre-emption over all workers.

The queues stay local. Each worker says who waits with it and who could give way, and that is soon
out of date. So it beats while it says anything, and what it has said lapses when the beats stop.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from msgspec import Struct

from pd_proxy.admission.giving_way import GivingWay
from pd_proxy.admission.offers import Offers
from pd_proxy.admission.other_queues import OtherQueues, earmark
from pd_proxy.admission.preemption import Preemptor
from pd_proxy.admission.queue import Queue
from pd_proxy.admission.said import Said, Speaker
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import Touch
from pd_proxy.doors.view import View
from pd_proxy.fleet.state import DeploymentState, Summed
from proxy_core.endpoints.endpoint import Rank

_BEAT = 0.15
LAPSES_AFTER = 0.6
_NOTHING = Said()


class Saying(Struct, omit_defaults=True):
    deployments: dict[str, Said] = {}
    beat: int = 0


class _Deployment:
    """Joins one deployment's queues and pre-emption to those of the other workers."""

    def __init__(self, summed: Summed, preemptor: Preemptor, speaker: Speaker) -> None:
        self.summed, self._preemptor, self._speaker = summed, preemptor, speaker
        self._prefillers, self._decoders = others = [
            OtherQueues(queue.order, queue.pool, speaker) for queue in summed.queues
        ]
        self._offers = Offers(speaker)
        self._giving_way = GivingWay(preemptor, summed.decoders.pool, speaker)
        self._heard: dict[str, Said] = {}
        for queue, theirs in zip(summed.queues, others, strict=True):
            queue.share(theirs)
        preemptor.share(self._offers)
        summed.prompts_on_prefillers.share(speaker)
        summed.prompts_on_decoders.share(speaker)

    def say(self, now: float) -> Said:
        summed, preemptor = self.summed, self._preemptor
        if not (preemptor.is_on or self._heard or any(map(_has_an_order, summed.queues))):
            return _NOTHING
        self._withdraw_asks()
        earmarks = [earmark(one.ask.priority, one.rank) for one in self._offers.for_the_queue()]
        answers = self._giving_way.answers(now)
        return Said(
            self._prefillers.say(summed.prefillers.room, [], now),
            self._decoders.say(summed.decoders.room, earmarks, now),
            preemptor.seating.say() if preemptor.is_on else _NOTHING.occupied,
            self._giving_way.offers(now),
            self._offers.say(),
            answers,
            summed.headroom.say(now),
            summed.prompts_on_prefillers.say(now),
            summed.prompts_on_decoders.say(now),
        )

    def hear(self, worker: str, said: Said, now: float) -> None:
        summed, preemptor = self.summed, self._preemptor
        if said == (before := self._heard.get(worker, _NOTHING)):
            return
        self._heard[worker] = said
        if said is _NOTHING:
            del self._heard[worker]
            self._offers.forget(worker)
        self._prefillers.hear(worker, said.prefillers, now)
        self._decoders.hear(worker, said.decoders, now)
        summed.headroom.hear(worker, said.headroom)
        summed.prompts_on_prefillers.hear(worker, said.on_prefillers)
        summed.prompts_on_decoders.hear(worker, said.on_decoders)
        preemptor.seating.hear(worker, said.occupied)
        for asking in self._offers.hear(worker, said.offers, said.asks, said.answers, now):
            # As with a seat that one of our own has left, headroom does not keep a request from it.
            is_for_the_queue = not (asking.ask.is_in_engine or self._speaker.is_waking(now))
            if is_for_the_queue and _has_a_free_seat(asking.rank):
                summed.decoders.admit_on(asking.rank, above=asking.ask.priority + 1)
        self._giving_way.hear(worker, said.asks, now)
        if _priorities(said) - _priorities(before):
            self._giving_way.note_new_wait()
        pairs = (said.prefillers, before.prefillers), (said.decoders, before.decoders)
        for queue, (new, old) in zip(summed.queues, pairs, strict=True):
            if (new.lines, new.accounts) != (old.lines, old.accounts) and (new.lines or old.lines):
                queue.advance()
        self._withdraw_asks()
        are_offers_new = (said.offers, said.answers) != (before.offers, before.answers)
        preemptor.look_again(now, are_offers_new)

    def hear_own(self, said: Said) -> None:
        pairs = (self._prefillers, said.prefillers), (self._decoders, said.decoders)
        for queue, (others, ours) in zip(self.summed.queues, pairs, strict=True):
            if others.hear_own(ours):
                queue.advance()

    def _withdraw_asks(self) -> None:
        if self._offers:
            waiting = Counter[int]()
            for line in self.summed.decoders.order.lines():
                waiting[line.priority] += len(line.entries)
            self._offers.withdraw_the_needless(waiting)


class _Speaker:
    def __init__(self, view: View, hurry: Callable[[], None]) -> None:
        self.id, self._view, self._hurry = view.me.id, view, hurry
        self.others = 0

    def hurry(self) -> None:
        self._hurry()

    def is_waking(self, now: float) -> bool:
        return self._view.touch(now) is Touch.WAKING


class OrderPart(Part[Saying]):
    """Add it after the ranks' load, so that a request which has left a queue is seen to run."""

    name, schema = "order", Saying

    def __init__(
        self, view: View, hurry: Callable[[], None], states: Mapping[str, DeploymentState]
    ) -> None:
        self._speaker, self._states = _Speaker(view, hurry), states
        self._deployments: dict[str, _Deployment] = {}
        self._lapses_at: dict[str, float] = {}  # for each worker that says anything
        self._workers: set[str] = set()

    def say(self, now: float) -> Saying:
        self._bring_up_to(now)
        every = ((name, one.say(now)) for name, one in self._deployments.items())
        said = {name: one for name, one in every if one != _NOTHING}
        return Saying(said, int(now / _BEAT) % 256 if said else 0)

    def hear(self, worker: Worker, said: Saying, now: float) -> None:
        self._bring_up_to(now)
        self._workers.add(worker.id)
        self._speaker.others = len(self._workers)
        self._hear(worker.id, said.deployments, now)

    def hear_own(self, said: Saying, now: float) -> None:
        for name, one in self._deployments.items():
            one.hear_own(said.deployments.get(name, _NOTHING))

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._workers.discard(worker.id)
        self._speaker.others = len(self._workers)
        self._hear(worker.id, {}, now)

    def _hear(self, worker: str, said: dict[str, Said], now: float) -> None:
        self._lapses_at.pop(worker, None)
        if said:
            self._lapses_at[worker] = now + LAPSES_AFTER
        for name, one in self._deployments.items():
            one.hear(worker, said.get(name, _NOTHING), now)

    def _bring_up_to(self, now: float) -> None:
        """Follow a reload, and let what silent workers have said lapse."""
        known, self._deployments = self._deployments, {}
        for name, state in self._states.items():
            if not (one := known.get(name)) or one.summed is not state.summed:
                one = _Deployment(state.summed, state.local.preemptor, self._speaker)
            self._deployments[name] = one
        # They are in the order in which they lapse.
        while (worker := next(iter(self._lapses_at), None)) and now >= self._lapses_at[worker]:
            self._hear(worker, {}, now)


def _has_an_order(queue: Queue) -> bool:
    return bool(len(queue) or queue.room.counts_seats or queue.order.shares.has_tenants)


def _has_a_free_seat(rank: Rank) -> bool:
    return rank.taken < rank.endpoint_load.slots and rank.sequences < rank.seats.limit


def _priorities(said: Said) -> set[int]:
    return {line.priority for line in said.decoders.lines}
