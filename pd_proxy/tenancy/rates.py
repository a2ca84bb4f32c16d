"""Tenants' rate limits over several workers. No I/O.

1. Each worker has its own copy of every bucket. It says how much it has spent in all, and takes
   what the others spend out of its copy.
2. It spends without asking only a small part of what is left, which bounds by how much all can
   overdraw the bucket before they hear of each other. For more it asks, which takes one round
   trip. Those that have asked before it come first.
3. A door that lacks the store assumes that each other door spends as much as it does.
4. A worker that is new, or was out of touch, takes the lowest of the others' levels.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import FRESH_FOR, LOST_AFTER, Touch
from pd_proxy.doors.view import View
from pd_proxy.tenancy.limits import REQUESTS, TOKENS, Limits

# After a worker's last spending, its total is said until all have heard it or have lost the worker.
_SAID_FOR = 2 * LOST_AFTER
_WANTS_LEVELS_FOR = 2.0
# The part of a bucket that the other workers together may have spent without our knowing.
_UNASKED = 0.08

Key = tuple[str, str]  # a tenant, and the name of its bucket
# Begins or refuses a request, given what those before it have asked of each bucket, and the time.
Decide = Callable[[Mapping[str, float], float], None]


class Spending(NamedTuple):
    """One worker's running total for one bucket."""

    since: float  # the total before it was last left out of the snapshots
    total: float
    asked: int = 0


class Said(Struct, frozen=True, array_like=True):
    number: int  # it rises with each ask
    spending: dict[Key, Spending]
    wants_levels: bool = False
    levels: dict[Key, float] = {}  # of the buckets that are not full, if someone wants them


class _Ask(NamedTuple):
    """A request that waits for its worker's snapshot to come back."""

    tenant: str
    tokens: int
    number: int
    decide: Decide


@dataclass(slots=True)
class _Account:
    total: float = 0
    since: float = 0
    heard: float = 0  # as much of the total as everyone knows of
    said_until: float = -math.inf


class Rates(Part[Said]):
    """One worker's, for all tenants."""

    name, schema = "rates", Said

    def __init__(self, view: View, hurry: Callable[[], None]) -> None:
        self._view, self._hurry = view, hurry
        self._limits: dict[str, Limits] = {}
        self._accounts: dict[Key, _Account] = {}
        self._active: dict[Key, _Account] = {}
        self._asks: deque[_Ask] = deque()
        self._number = 0
        self._others: dict[Worker, Said] = {}
        self._totals: dict[Worker, dict[Key, float]] = {}  # that we have taken out of our buckets
        self._asked_by_others = Counter[Key]()
        self._doors = 1  # that share our rates while we lack the store; otherwise 1
        self._back_while_cut_off_at = -math.inf

    def follow(self, tenant: str, limits: Limits) -> None:
        self._limits[tenant] = limits

    def must_ask(self, tenant: str, tokens: int, now: float) -> bool:
        if not (self._others and self._can_ask(now)):
            return False
        for name, bucket in self._limits[tenant].levels(now).items():
            account = self._accounts.get(key := (tenant, name))
            unheard = amount_of(name, tokens) + (account.total - account.heard if account else 0)
            if len(self._others) * unheard > _UNASKED * (bucket.level - self._asked_by_others[key]):
                return True
        return False

    def ask(self, tenant: str, tokens: int, decide: Decide) -> None:
        self._number += 1
        self._asks.append(_Ask(tenant, tokens, self._number, decide))
        self._hurry()

    def note_spent(self, tenant: str, name: str, amount: float, now: float) -> None:
        self._can_ask(now)
        self._activate((tenant, name), now).total += amount
        if self._doors > 1:
            self._limits[tenant].take_from(name, (self._doors - 1) * amount, now)

    def say(self, now: float) -> Said:
        asked = Counter[Key]()
        if not self._can_ask(now):
            self._decide(self._number, now)
        for ask in self._asks:
            for name, bucket in self._limits[ask.tenant].levels(now).items():
                self._activate(key := (ask.tenant, name), now)
                asked[key] = min(
                    asked[key] + amount_of(name, ask.tokens), max(0, int(bucket.level))
                )
        self._active = {key: one for key, one in self._active.items() if now < one.said_until}
        spending = {
            key: Spending(it.since, it.total, asked[key]) for key, it in self._active.items()
        }
        wants_levels = self._wants_levels(now)
        is_wanted = any(one.wants_levels for one in self._others.values())
        return Said(self._number, spending, wants_levels, self._levels(now) if is_wanted else {})

    def hear(self, worker: Worker, said: Said, now: float) -> None:
        self._can_ask(now)
        self._note_asks(worker, said)
        totals = self._totals.get(worker)
        if totals is None:
            self._totals[worker] = {key: one.total for key, one in said.spending.items()}
        else:
            for key, (since, total, _) in said.spending.items():
                if (more := total - totals.get(key, since)) and key[0] in self._limits:
                    self._limits[key[0]].take_from(key[1], self._doors * more, now)
                totals[key] = total
        if said.levels and self._wants_levels(now):
            self._take_levels(said.levels, now)

    def hear_own(self, said: Said, now: float) -> None:
        if self._view.touch(now) is Touch.CUT_OFF:
            self._back_while_cut_off_at = now
        for key, spending in said.spending.items():
            self._accounts[key].heard = spending.total
        self._decide(said.number, now)

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._note_asks(worker, Said(0, {}))
        del self._others[worker]
        self._totals.pop(worker, None)

    def _decide(self, up_to: int, now: float) -> None:
        while self._asks and self._asks[0].number <= up_to:
            tenant, _, _, decide = self._asks.popleft()
            decide({name: self._asked_by_others[tenant, name] for name in (REQUESTS, TOKENS)}, now)
            self._hurry()

    def _note_asks(self, worker: Worker, said: Said) -> None:
        before = self._others.get(worker, Said(0, {}))
        self._others[worker] = said
        for sign, one in (-1, before), (1, said):
            for key, spending in one.spending.items():
                if spending.asked:
                    self._asked_by_others[key] += sign * spending.asked
        if said.wants_levels and not before.wants_levels:
            self._hurry()

    def _can_ask(self, now: float) -> bool:
        """This also notices when we lose the store, and when we have it again."""
        if self._view.touch(now) is not Touch.CUT_OFF:
            self._doors = 1
            return True
        if self._doors == 1:
            self._go_on_alone(now)
        return now < self._back_while_cut_off_at + FRESH_FOR

    def _go_on_alone(self, now: float) -> None:
        ours = self._view.me.door_id
        self._doors = len({ours, *(one.door_id for one in self._others)})
        for worker in [one for one in self._others if one.door_id != ours]:
            self._note_asks(worker, Said(0, {}))
            self._totals.pop(worker, None)
        for (tenant, name), account in self._active.items():
            unheard = account.total - account.heard
            self._limits[tenant].take_from(name, (self._doors - 1) * unheard, now)

    def _activate(self, key: Key, now: float) -> _Account:
        if not (account := self._active.get(key)):
            account = self._active[key] = self._accounts.setdefault(key, _Account())
            account.since = account.heard = account.total
        account.said_until = now + _SAID_FOR
        return account

    def _wants_levels(self, now: float) -> bool:
        return now < self._view.contact.current_since + _WANTS_LEVELS_FOR

    def _levels(self, now: float) -> dict[Key, float]:
        return {
            (tenant, name): bucket.level
            for tenant, limits in self._limits.items()
            for name, bucket in limits.levels(now).items()
            if bucket.level < bucket.size
        }

    def _take_levels(self, levels: dict[Key, float], now: float) -> None:
        # What the store has kept may be hours old.
        if self._view.touch(now) is Touch.CURRENT:
            for (tenant, name), level in levels.items():
                if (limits := self._limits.get(tenant)) and (ours := limits.levels(now).get(name)):
                    limits.take_from(name, max(0, ours.level - level), now)


def amount_of(name: str, tokens: int) -> int:
    return tokens if name == TOKENS else 1
