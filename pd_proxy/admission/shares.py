"""How much work each tenant has had, for its weight. No I/O.

Work is counted in tokens: those of the prompt that were not cached, and twice those of the reply.

1. A request is charged an estimate for all its sequences when it is admitted. Its output counts as
   it is made, and the estimate is corrected when it ends.
2. A tenant that had nothing waiting has saved nothing up.
3. Work that is done while no other tenant of its priority waits takes nothing from anyone. So it
   brings a tenant level with those that have had more, but never puts it in debt.
4. Debts end once no one of that priority has waited for a moment.

So the accounts matter only while requests wait. Until one does, we merely list the open requests.

With several workers, each keeps all the accounts of the service. It adds what the others' own work
has grown by, and takes their figure where that is higher. So they agree again after any loss.
"""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.said import Accounts, Balance
from proxy_core.exchange.client_keys import DEFAULT_TENANT
from proxy_core.scheduling.policy import Demand

_COST_OF_OUTPUT = 2
_FIRST_GUESS_OF_OUTPUT = 256.0
_SMOOTHING = 0.2
_UPDATE_INTERVAL = 0.25
# A queue that is empty for less than this is still contended. Bursts begin and end raggedly.
_LULL = 1.0
_MOST_SAID = 1024


@dataclass(eq=False, slots=True)
class _Charge:
    """What a share has been charged for one open request."""

    claim: Claim
    prompt_tokens: int
    sequences: int
    admitted_at: float
    owes_prompt: bool = True  # unless that was computed while no one else waited
    prompt_to_come: float = 0  # these two are estimates of work
    output_to_come: float = 0
    output_seen: int = 0  # in tokens
    counted: float = 0  # the work of that output, less what rule 3 has let off


@dataclass(eq=False, slots=True)
class Share:
    """One tenant's account at one queue and one priority. The lowest `served` goes next."""

    _tier: "_Tier"
    tenant: str
    weight: float
    served: float = 0  # work divided by weight
    settled: float = 0  # the same, without the estimates
    admitted_at: float = -math.inf
    _work: float = 0  # that this worker has ever counted
    _to_come: float = 0
    _elsewhere: dict[str, Balance] = field(default_factory=dict)  # by worker
    _to_come_elsewhere: float = 0
    _charges: dict[Claim, _Charge] = field(default_factory=dict)
    # Of its recent requests: the output of one sequence, and how much of a prompt was not cached.
    _typical_output: float = _FIRST_GUESS_OF_OUTPUT
    _typical_prompt: float = 1
    _typical_uncached: float = 1

    def catch_up(self, settled: float) -> None:
        """The others' estimates are left out, since they may get most of those back."""
        if settled > self.settled:
            self.settled = settled
            self._changed()

    def set_weight(self, weight: float) -> None:
        """What it owes stays the same in tokens."""
        debt = max(0.0, self.settled - self._tier.level)
        self.settled += debt * (self.weight / weight - 1)
        self.weight = weight
        self._changed()

    def charge(self, claim: Claim, demand: Demand, now: float) -> _Charge:
        """A retry, a resume or a further part is not charged again."""
        self.admitted_at = max(self.admitted_at, now)
        if not (charge := self._charges.get(claim)):
            charge = _Charge(claim, demand.tokens, max(demand.sequences, claim.parts), now)
            self._open(charge)
        return charge

    def estimate(self, demand: Demand) -> float:
        """Return by how much this request's admission would raise `served`."""
        return sum(self._estimates(demand.tokens, demand.sequences)) / self.weight

    def _estimates(self, prompt_tokens: int, sequences: int) -> tuple[float, float]:
        uncached = min(1.0, self._typical_uncached / self._typical_prompt)
        return prompt_tokens * uncached, _COST_OF_OUTPUT * self._typical_output * sequences

    def _open(self, charge: _Charge) -> None:
        estimates = self._estimates(charge.prompt_tokens, charge.sequences)
        charge.prompt_to_come, charge.output_to_come = estimates
        self._charges[charge.claim], self._tier.busy[self] = charge, None
        self._tier.running += charge.sequences
        self._to_come += charge.prompt_to_come + charge.output_to_come
        self._changed()

    def count_progress(self, now: float, only: _Charge | None = None) -> None:
        """Count what its open requests have made."""
        is_alone = not self._tier.has_rival_of(self)
        for charge in [only] if only else self._charges.values():
            if is_alone and now >= charge.admitted_at + _LULL:
                self._to_come -= charge.prompt_to_come
                charge.owes_prompt, charge.prompt_to_come = False, 0
            self._count_output(charge, charge.claim.output_tokens)
        self._changed()

    @property
    def running(self) -> int:
        return sum([one.sequences for claim, one in self._charges.items() if not claim.is_waiting])

    def close(self, claim: Claim, uncached_tokens: int, output_tokens: int) -> None:
        if not (charge := self._charges.get(claim)):
            return
        self._count_output(charge, output_tokens)
        if charge.owes_prompt:
            self._count(uncached_tokens)
        del self._charges[claim]
        if not self._charges:
            del self._tier.busy[self]
        self._tier.running = max(0, self._tier.running - charge.sequences)
        self._to_come -= charge.prompt_to_come + charge.output_to_come
        if output_tokens:
            each = output_tokens / charge.sequences
            self._typical_output += _SMOOTHING * (each - self._typical_output)
        if uncached_tokens and charge.prompt_tokens:
            self._typical_prompt += _SMOOTHING * (charge.prompt_tokens - self._typical_prompt)
            self._typical_uncached += _SMOOTHING * (uncached_tokens - self._typical_uncached)
        self._changed()

    def _count_output(self, charge: _Charge, tokens: int) -> None:
        # What we have seen may have been too much, but only what was counted is given back.
        work = max(_COST_OF_OUTPUT * (tokens - charge.output_seen), -charge.counted)
        charge.output_seen = tokens
        charge.counted += self._count(work)
        done = min(work, charge.output_to_come)
        charge.output_to_come -= done
        self._to_come -= done

    def _count(self, work: float) -> float:
        """Return as much of it as rule 3 lets count."""
        if not self._tier.has_rival_of(self):
            work = min(work, max(0.0, self._tier.most - self.settled) * self.weight)
        self.settled += work / self.weight
        self._work += work
        self._tier.worked[self] = None
        return work

    def say(self, priority: int) -> Balance:
        waiting = self._tier.waiting.get(self, 0) - self._waiting_elsewhere
        to_come = self._to_come if self._charges else 0
        own = self._work, to_come, self.running, waiting
        return Balance(priority, self.tenant, self.weight, self.settled, *own)

    def hear(self, worker: str, said: Balance | None) -> None:
        tier, was_waiting = self._tier, self._waiting_elsewhere
        before = self._elsewhere.pop(worker, None)
        if said:
            self._elsewhere[worker] = said
            if before:
                self.settled += (said.work - before.work) / self.weight
            if said.weight == self.weight:
                self.settled = max(self.settled, said.settled)
            elif self not in tier.waiting:
                self.settled = max(self.settled, tier.level)
        self._to_come_elsewhere = sum([one.to_come for one in self._elsewhere.values()])
        tier.running_elsewhere += (said.running if said else 0) - (before.running if before else 0)
        tier.count_waiting(self, self._waiting_elsewhere - was_waiting)
        self._changed()

    @property
    def _waiting_elsewhere(self) -> int:
        return sum([one.waiting for one in self._elsewhere.values()])

    def _changed(self) -> None:
        to_come = (self._to_come if self._charges else 0) + self._to_come_elsewhere
        self.served = self.settled + to_come / self.weight
        self._tier.most = max(self._tier.most, self.settled)
        self._tier.on_change(self)


@dataclass(eq=False, slots=True)
class _Tier:
    """The shares of one priority."""

    on_change: Callable[[Share], None]
    shares: dict[str, Share] = field(default_factory=dict)
    waiting: dict[Share, int] = field(default_factory=dict)  # how many requests, at any worker
    busy: dict[Share, None] = field(default_factory=dict)  # those with open requests
    worked: dict[Share, None] = field(default_factory=dict)  # since we last told other workers
    level: float = 0  # the most that a tenant had settled when it was admitted in its turn
    most: float = 0  # that any has had settled
    waited_at: float = -math.inf
    running: int = 0  # sequences; those that have gone back to wait are noticed a little late
    running_elsewhere: int = 0

    def count_waiting(self, share: Share, more: int) -> None:
        if count := self.waiting.get(share, 0) + more:
            self.waiting[share] = count
        else:
            self.waiting.pop(share, None)

    def has_rival_of(self, share: Share) -> bool:
        return len(self.waiting) > (share in self.waiting)


class Shares:
    """The tenants' accounts at one queue. `on_change` is told when one's `served` has changed."""

    def __init__(self, on_change: Callable[[Share], None]) -> None:
        def if_waiting(share: Share) -> None:
            if share in share._tier.waiting:
                on_change(share)

        self._tiers = [_Tier(if_waiting) for _ in Priority]
        self._weights: Mapping[str, float] = {}
        self._updated_at = -math.inf
        self._said_until: dict[tuple[int, Share], float] = {}
        # Each with what it asked for, and when it was admitted.
        self._uncharged: dict[Claim, tuple[Demand, float]] = {}

    @property
    def has_tenants(self) -> bool:
        return bool(self._weights)

    @property
    def are_several_waiting(self) -> bool:
        return sum([len(tier.waiting) for tier in self._tiers]) > 1

    @property
    def _is_contended(self) -> bool:
        high, normal, low = self._tiers
        return bool(high.waiting or normal.waiting or low.waiting)

    def of(self, claim: Claim) -> Share:
        return self._of(claim.priority, claim.tenant, claim.weight)

    def _of(self, priority: int, tenant: str, weight: float) -> Share:
        tier = self._tiers[priority]
        if not (share := tier.shares.get(tenant)):
            share = tier.shares[tenant] = Share(tier, tenant, self._weights.get(tenant, weight))
        return share

    def served(self, priority: int, tenant: str) -> float:
        return share.served if (share := self._tiers[priority].shares.get(tenant)) else math.inf

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """These hold for the requests that are open already, too."""
        self._weights = weights
        for tier in self._tiers:
            for tenant, share in tier.shares.items():
                share.set_weight(weights.get(tenant, share.weight))
            tier.most = max([tier.level, *(share.settled for share in tier.shares.values())])

    def is_starved(self, priority: int, part: float) -> bool:
        """Say whether the priority has no more than this part of the sequences that are running."""
        running = [tier.running + tier.running_elsewhere for tier in self._tiers]
        return running[priority] <= part * sum(running)

    def bring_up_to(self, now: float) -> None:
        """Call this before a request begins to wait, and now and then while any waits."""
        for tier in self._tiers:
            if tier.waiting:
                tier.waited_at = now
            elif now >= tier.waited_at + _LULL:
                tier.level = tier.most
        while self._uncharged:
            claim, (demand, admitted_at) = self._uncharged.popitem()
            self.of(claim).count_progress(now, self._charge(claim, demand, True, admitted_at))
        if now >= self._updated_at + _UPDATE_INTERVAL:
            self._updated_at = now
            for tier in self._tiers:
                for share in tier.busy:
                    share.count_progress(now)
                tier.running = sum([share.running for share in tier.busy])

    def keep_debts(self, now: float) -> None:
        """Requests have been waiting elsewhere until now."""
        for tier in self._tiers:
            tier.waited_at = now

    def begin_wait(self, share: Share, next_in_line: Share | None) -> None:
        tier = share._tier
        if share not in tier.waiting:
            # The line for one model may be far behind that for another.
            share.catch_up(min(tier.level, next_in_line.settled if next_in_line else math.inf))
        tier.count_waiting(share, 1)

    def end_wait(self, share: Share) -> None:
        share._tier.count_waiting(share, -1)

    def charge(self, claim: Claim, demand: Demand, is_in_turn: bool, now: float) -> None:
        """`is_in_turn` says that no tenant which has had less is passed over for it."""
        if claim.tenant == DEFAULT_TENANT and not self._weights:
            return  # there are no tenants
        claim.charge_to(self)
        if self._is_contended:
            self._charge(claim, demand, is_in_turn, now)
        elif claim not in self._uncharged:
            self._uncharged[claim] = demand, now

    def settle(self, claim: Claim, uncached_tokens: int, output_tokens: int) -> None:
        self._uncharged.pop(claim, None)
        self.of(claim).close(claim, uncached_tokens, output_tokens)

    def _charge(self, claim: Claim, demand: Demand, is_in_turn: bool, now: float) -> _Charge:
        share, tier = self.of(claim), self._tiers[claim.priority]
        if is_in_turn and share.settled >= tier.level:
            tier.level = share.settled
        elif share not in tier.waiting:
            share.catch_up(tier.level)
        return share.charge(claim, demand, now)

    def say(self, now: float) -> Accounts:
        """Return the accounts that our own requests have had to do with of late."""
        if self._is_contended:
            self.bring_up_to(now)
        for priority, tier in enumerate(self._tiers):
            waiting = [one for one, count in tier.waiting.items() if count > one._waiting_elsewhere]
            for share in (*waiting, *tier.busy, *tier.worked):
                self._said_until[priority, share] = now + _LULL
            tier.worked.clear()
        self._said_until = {key: until for key, until in self._said_until.items() if now < until}
        latest = heapq.nlargest(_MOST_SAID, self._said_until, key=self._said_until.__getitem__)
        balances = [share.say(priority) for priority, share in latest]
        return Accounts(balances, [tier.level for tier in self._tiers] if balances else [])

    def hear(self, worker: str, before: Accounts, said: Accounts, now: float) -> None:
        if self._is_contended or any(one.waiting for one in said.balances):
            self.bring_up_to(now)
        for tier, level in zip(self._tiers, said.levels, strict=False):
            if level > tier.level:
                tier.level, tier.most = level, max(tier.most, level)
                # We may be new, or have been cut off. What was done meanwhile is no one's credit.
                for share in [] if before.levels else tier.waiting:
                    share.catch_up(level)
        balances = {(one.priority, one.tenant): one for one in said.balances}
        for one in before.balances:
            if (one.priority, one.tenant) not in balances:
                self._of(one.priority, one.tenant, one.weight).hear(worker, None)
        for one in balances.values():
            self._of(one.priority, one.tenant, one.weight).hear(worker, one)
