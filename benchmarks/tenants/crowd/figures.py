"""The figures of a run under load, each with its target if it has one."""

import bisect
import statistics
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from benchmarks.relay.report import percentile
from benchmarks.tenants.crowd import mix
from benchmarks.tenants.crowd.run import Run
from benchmarks.tenants.crowd.tries import Outcome, Try
from benchmarks.tenants.crowd.usage import Account, audit

WARM_UP = 10
_COST_OF_OUTPUT = 2  # as docs/tenants.md defines work


class Figure(NamedTuple):
    name: str
    value: str
    target: str = ""
    is_met: bool = True


def first_token_ms(chat: Try) -> float:
    """A chat that never got one has waited for at least as long as it lasted."""
    return 1000 * ((chat.first_token or chat.ended) - chat.sent)


class Figures:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._chats = [one for one in run.tries if one.tenant == mix.CHAT]
        self._pause = began, resumed = run.pause or (run.end, run.end)
        # The chats that a pause has held come all at once, and would fill even an empty cluster.
        held = [one.ended for one in self._chats if began <= one.sent <= resumed]
        self._pause_and_rush = began, max([resumed, *held])
        self._accepted = [one for one in self._chats if one.outcome is not Outcome.REFUSED]
        self.counted_chats = [
            one
            for one in self._accepted
            if one.sent >= run.start + WARM_UP and not _is_during(one, self._pause_and_rush)
        ]
        self._accounts = {name: Account(legs) for name, legs in run.legs.items()}
        self._audit = audit(run.usage, run.legs, run.tries)

    def all(self, empty: list[float]) -> list[Figure]:
        """`empty` has the chats' times to their first token on an empty cluster, if measured."""
        parts = self._of_chats(empty), self._of_seats(), self._of_work(), self._of_usage()
        figures = [one for part in (*parts, self._of_batch(), self._of_machine()) for one in part]
        return sorted(figures, key=lambda figure: not figure.target)

    def faults(self) -> Iterator[str]:
        for one in self._run.tries:
            if one.detail and not one.is_retried:
                yield f"{one.id} ({one.kind}): {one.outcome}, {one.status} {one.detail!r}"

    def untrue_usage(self) -> list[str]:
        return self._audit.untrue

    def slowest_chats(self) -> Iterator[list[str]]:
        """Each one's id, when it was sent, and the milliseconds from then to each later stage."""
        for chat in sorted(self.counted_chats, key=first_token_ms, reverse=True):
            sent = datetime.fromtimestamp(chat.sent).time().isoformat("milliseconds")
            row = [chat.id, sent, f"{chat.sent - self._run.start:.2f}"]
            for role in ("prefill", "decode"):
                legs = [leg for leg in self._run.legs.get(chat.id, ()) if leg.role == role]
                spans = ((leg.arrived, leg.first_token or leg.ended) for leg in legs)
                offsets = ([f"{1000 * (at - chat.sent):.0f}" for at in span] for span in spans)
                row.append(", ".join(map(" to ".join, offsets)))
            yield [*row, f"{first_token_ms(chat):.0f}"]

    def _of_chats(self, empty: list[float]) -> Iterator[Figure]:
        failed = sum(one.outcome is not Outcome.WHOLE for one in self._chats)
        yield Figure(
            "Chats refused or failed", f"{failed} of {len(self._chats)}", "none", not failed
        )
        waits = list(map(first_token_ms, self.counted_chats))
        if len(waits) > 1 and empty:
            ratio = percentile(waits, 99) / percentile(empty, 99)
            name = "Chats' p99 first token, over an empty cluster's"
            yield Figure(name, f"{ratio:.2f}", "at most 1.5", ratio <= 1.5)
        yield Figure("Chats' first token, p50 / p99", _spread(waits))
        yield Figure("The same on an empty cluster", _spread(empty))
        early = [one for one in self._accepted if one.sent < self._run.start + WARM_UP]
        yield Figure(
            f"The same in the first {WARM_UP} s", _spread(list(map(first_token_ms, early)))
        )
        (began, resumed), (_, cleared) = self._pause, self._pause_and_rush
        rush = [first_token_ms(one) for one in self._accepted if resumed < one.sent <= cleared]
        yield Figure("The same while the chats that the pause held run", _spread(rush))
        lengths = f"{resumed - began:.1f} + {cleared - resumed:.1f} s"
        yield Figure("The pause, and until the chats that it held had ended", lengths)

    def _of_seats(self) -> Iterator[Figure]:
        began, resumed = self._pause
        times = [at for at in self._run.seats if not began <= at <= resumed]
        waiting = {tenant: self._times_waiting(tenant, times) for tenant in mix.EQUALS}
        in_use = {at: self._run.seats[at] for at in set[float]().union(*waiting.values())}
        share = statistics.mean(in_use.values() or [0])
        yield Figure("Seats in use while requests wait", f"{share:.1%}", "over 90%", share > 0.9)
        later = [share for at, share in in_use.items() if at >= self._run.start + WARM_UP]
        yield Figure(f"Seats in use from {WARM_UP} s on", f"{statistics.mean(later or [0]):.1%}")
        backlog = " / ".join(f"{len(one) / len(times):.0%}" for one in waiting.values())
        yield Figure("Time for which each equal tenant had requests waiting", backlog)

    def _times_waiting(self, tenant: str, times: list[float]) -> set[float]:
        """Those of `times` at which it had an open request without a token from any decoder."""
        found: set[float] = set()
        for one in self._run.tries:
            if one.tenant == tenant:
                legs = [leg for leg in self._run.legs.get(one.id, ()) if leg.role == "decode"]
                until = min([one.ended, *(leg.first_token for leg in legs if leg.first_token)])
                found.update(times[bisect.bisect(times, one.sent) : bisect.bisect(times, until)])
        return found

    def _of_work(self) -> Iterator[Figure]:
        done, kept, totals = Counter[str](), Counter[str](), Counter[str]()
        for name, account in self._accounts.items():
            tenant, prompt = name.split("-")[0], min(account.computed, account.prompt_tokens)
            done[tenant] += account.computed + _COST_OF_OUTPUT * account.made
            kept[tenant] += prompt + _COST_OF_OUTPUT * account.completion_tokens
            totals.update(computed=account.computed, prompt=prompt)
            totals.update(made=account.made, output=account.completion_tokens)
        gap = _gap(done)
        amounts = " and ".join(f"{done[tenant]:,}" for tenant in mix.EQUALS)
        value = f"{gap:.1%} apart ({amounts})"
        yield Figure("Two equal tenants' work", value, "within 10%", gap <= 0.1)
        yield Figure("Their work without what was done twice", f"{_gap(kept):.1%} apart")
        twice = 1 - totals["prompt"] / totals["computed"], 1 - totals["output"] / totals["made"]
        yield Figure("Work thrown away, prefill / decode", "{:.1%} / {:.1%}".format(*twice))

    def _of_usage(self) -> Iterator[Figure]:
        found = self._audit
        value = f"{len(found.untrue)} untrue, {found.equal} equal, {found.estimated} estimated"
        yield Figure("Usage lines", value, "none untrue", not found.untrue)
        errors = (
            f"{name} {found.error_total[name]:,} of {total:,}"
            for name, total in sorted(found.true_total.items())
        )
        yield Figure("Estimates are off by", ", ".join(errors))

    def _of_batch(self) -> Iterator[Figure]:
        run = self._run
        outcomes = Counter(one.outcome for one in run.tries)
        wrong = outcomes[Outcome.WRONG]
        yield Figure(
            "Wrong replies", f"{wrong} of {wrong + outcomes[Outcome.WHOLE]}", "none", not wrong
        )
        batch = [one for one in run.tries if one.tenant not in (mix.CHAT, mix.STORM)]
        final = Counter(one.outcome for one in batch if not one.is_retried)
        failed = final[Outcome.REFUSED] + final[Outcome.BROKEN] + final[Outcome.ERROR_INSIDE]
        counts = final[Outcome.WHOLE], failed, len(batch) - final.total()
        yield Figure("Batch requests whole / failed / retries", " / ".join(map(str, counts)))
        yield Figure("Errors inside a 200", str(outcomes[Outcome.ERROR_INSIDE]))
        long = [one for one in batch if one.tenant == mix.ARCHIVE]
        begun = sum(any(leg.first_token for leg in run.legs.get(one.id, ())) for one in long)
        whole = sum(one.outcome is Outcome.WHOLE for one in long)
        yield Figure("Long prompts sent / computed / whole", f"{len(long)} / {begun} / {whole}")
        yield Figure(
            "Suspensions / restarts", f"{run.recovery.suspensions} / {run.recovery.restarts}"
        )
        yield Figure(
            "The storm's 429s a second", f"{run.storm_refusals / (run.end - run.start):,.0f}"
        )

    def _of_machine(self) -> Iterator[Figure]:
        cpu = self._run.machine_cpu
        both = f"{statistics.mean(cpu):.0%} / {max(cpu):.0%}"
        yield Figure("The machine's CPU, mean / busiest second", both)
        by_kind = ", ".join(f"{name} {percent}" for name, percent in self._run.cpu.items())
        yield Figure("Percent of one core", by_kind)


def _is_during(chat: Try, period: tuple[float, float]) -> bool:
    """A chat that was sent just before a pause may be held by it."""
    return chat.sent <= period[1] and (chat.first_token or chat.ended) >= period[0] < period[1]


def _gap(work: Counter[str]) -> float:
    less, more = sorted(work[tenant] for tenant in mix.EQUALS)
    return more / max(less, 1) - 1


def _spread(waits: list[float]) -> str:
    if len(waits) < 2:
        return "-"
    return f"{percentile(waits, 50):.0f} / {percentile(waits, 99):.0f} ms ({len(waits)} chats)"
