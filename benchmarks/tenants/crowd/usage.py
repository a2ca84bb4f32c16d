"""The usage log against the engines' own account of each request."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from benchmarks.tenants.crowd.tries import Try
from engine_sim.request_log import Entry

FIGURES = "prompt_tokens", "cached_tokens", "completion_tokens"


class UsageLine(msgspec.Struct):
    request_id: str
    status: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    estimated: list[str]


@dataclass(frozen=True)
class Account:
    """What the engines have done for one request, over all its legs."""

    legs: list[Entry]

    @property
    def prompt_tokens(self) -> int:
        """A leg that continues a reply has a longer prompt."""
        return min((leg.prompt_tokens for leg in self.legs), default=0)

    @property
    def computed(self) -> int:
        return sum(leg.computed_tokens for leg in self.legs)

    @property
    def made(self) -> int:
        return sum(sum(leg.made) for leg in self.legs if leg.role == "decode")

    @property
    def cached_tokens(self) -> set[int]:
        """A prompt that was computed more than once has a count for each time."""
        size = self.prompt_tokens
        legs = [leg for leg in self.legs if leg.computed_tokens and leg.prompt_tokens == size]
        return {leg.cached_tokens for leg in legs} or {0}

    @property
    def completion_tokens(self) -> int:
        """Each sample counts as far as it got, however often it was begun or continued."""
        size, reached = self.prompt_tokens, Counter[int]()
        for leg in self.legs:
            # The proxy frees unused KV by asking a decoder for one token, which is no output.
            if leg.is_whole and (leg.prompt_tokens, leg.made) == (size, [1]):
                continue
            for sample, made in enumerate(leg.made if leg.role == "decode" else (), leg.seed or 0):
                reached[sample] = max(reached[sample], leg.prompt_tokens - size + made)
        return reached.total()


@dataclass
class Audit:
    """Each line is counted once, by its worst figure."""

    equal: int = 0
    estimated: int = 0
    untrue: list[str] = field(default_factory=list)
    # For each figure, over the lines that estimate it: the engines' count, and the error.
    true_total: Counter[str] = field(default_factory=Counter)
    error_total: Counter[str] = field(default_factory=Counter)

    def add(self, line: UsageLine, account: Account) -> None:
        nearest = min(account.cached_tokens, key=lambda count: abs(count - line.cached_tokens))
        true = account.prompt_tokens if account.computed else 0, nearest, account.completion_tokens
        errors = {}
        for name, count in zip(FIGURES, true, strict=True):
            errors[name] = abs(count - getattr(line, name))
            if name in line.estimated:
                self.true_total[name] += count
                self.error_total[name] += errors.pop(name)
        if any(errors.values()):
            self.untrue.append(f"{line}, but the engines have {true}")
        elif line.estimated:
            self.estimated += 1
        else:
            self.equal += 1


def audit(lines: list[UsageLine], legs: dict[str, list[Entry]], tries: list[Try]) -> Audit:
    """A line with no tokens, for a request that no engine saw, is right but is not counted."""
    found = Audit()
    for line in lines:
        if line.request_id in legs or any(getattr(line, name) for name in FIGURES):
            found.add(line, Account(legs.get(line.request_id, [])))
    times_logged = Counter(line.request_id for line in lines)
    for name in {*legs, *(one.id for one in tries if one.status == 200)}:
        if times_logged[name] != 1:
            found.untrue.append(f"{name} has {times_logged[name]} lines")
    return found
