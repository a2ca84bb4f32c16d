"""Noticing a decoder that computes the prompts whose KV it should have pulled. No I/O.

Such a decoder gives right answers, so only its own counters show the fault. We accuse a rank when
it has answered several hand-offs, has pulled no token at all, and has computed more than it had to.
Several workers tell each other what they have sent, since the counters move for all of them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.family.gauges import PromptTokens

_HANDOFFS_NEEDED = 3
_REMEMBERED = 600.0


@dataclass(slots=True)
class Sent:
    handoffs: int = 0  # that it has answered
    to_compute: int = 0  # tokens that no prefiller has computed for it

    def __add__(self, other: "Sent") -> "Sent":
        return Sent(self.handoffs + other.handoffs, self.to_compute + other.to_compute)

    def __sub__(self, other: "Sent") -> "Sent":
        return Sent(self.handoffs - other.handoffs, self.to_compute - other.to_compute)


@dataclass(slots=True)
class _Since:
    """How things stood when a rank was last seen to pull."""

    counts: PromptTokens
    sent: Sent
    is_due_at: float = math.inf  # by when its counters must show a pull
    computed: int = 0  # by the last look


class _Flow:
    """What we have sent one decoder, and what its ranks' counters have said since."""

    def __init__(self) -> None:
        self.sent: defaultdict[str, Sent] = defaultdict(Sent)
        self.told: dict[str, Sent] = {}  # the part of that which the other workers know of
        self.not_pulling: list[str] = []
        self._since: dict[str, _Since] = {}

    def look(self, node: Endpoint, now: float, lag: float, is_shared: bool = False) -> None:
        before, self._since, self.not_pulling = self._since, {}, []
        # A DP proxy that picks gives its ranks a request each in turn.
        sharers = len(node.ranks) if node.picks_own_ranks else 1
        for rank in node.ranks:
            if not (counts := node.prompt_tokens.get(rank.name)):
                continue
            sent, since = self.sent[_key(rank)], before.get(rank.name)
            if not since or counts.pulled != since.counts.pulled or counts < since.counts:
                since = _Since(counts, replace(sent))
            self._since[rank.name] = since
            if sent.handoffs - since.sent.handoffs >= _HANDOFFS_NEEDED * sharers:
                since.is_due_at = min(since.is_due_at, now + lag)
            its_own = (sent.to_compute - since.sent.to_compute) / sharers
            earlier, since.computed = since.computed, counts.since(since.counts).computed
            # Other workers have yet to tell us of their latest requests.
            if now >= since.is_due_at and (earlier if is_shared else since.computed) > its_own:
                self.not_pulling.append(rank.name)

    def take_news(self) -> dict[str, Sent]:
        told, self.told = self.told, {key: replace(sent) for key, sent in self.sent.items()}
        news = {key: sent - told.get(key, Sent()) for key, sent in self.sent.items()}
        return {key: sent for key, sent in news.items() if sent != Sent()}

    def hear(self, news: dict[str, Sent]) -> None:
        for key, sent in news.items():
            self.sent[key] += sent
            self.told[key] = self.told.get(key, Sent()) + sent

    def start_afresh(self) -> None:
        self._since = {}


class KvFlow:
    """Compares what we have sent each decode rank with what its counters say."""

    def __init__(self) -> None:
        # What went wrong with an endpoint's latest hand-off, if that did not come about.
        self.missed: WeakKeyDictionary[Endpoint, str] = WeakKeyDictionary()
        # How a decoder's prompt has differed from its prefiller's, and when.
        self._other_prompts: WeakKeyDictionary[Epoch, tuple[str, float]] = WeakKeyDictionary()
        self.connector_changed_at = -math.inf
        # Until a hand-off has worked, the engines may have a connector that cannot prefill locally.
        self.has_worked = False
        self._flows: WeakKeyDictionary[Endpoint, _Flow] = WeakKeyDictionary()
        self._is_shared = False

    @property
    def doubts_connector(self) -> bool:
        """Whether hand-offs have been tried, and none has gone as the connector says."""
        return not self.has_worked and bool(self.missed)

    def not_pulling(self, decoder: Endpoint) -> list[str]:
        """Return the names of its ranks that do not pull."""
        return self._flows.get(decoder, _Flow()).not_pulling

    def note_sent(self, rank: Rank, to_compute: int) -> None:
        self._flow_of(rank.endpoint).sent[_key(rank)].to_compute += to_compute

    def take_news(self) -> dict[str, dict[str, Sent]]:
        """Return what we have sent since the last call, by each decoder's address and rank."""
        news = ((node, flow.take_news()) for node, flow in self._flows.items())
        return {str(node.address): sent for node, sent in news if sent}

    def hear(self, news: dict[str, dict[str, Sent]], decoders: Iterable[Endpoint]) -> None:
        """Take in another worker's news."""
        self._is_shared = True
        for node in decoders:
            if sent := news.get(str(node.address)):
                self._flow_of(node).hear(sent)

    def start_afresh(self) -> None:
        """Some of another worker's news may have been lost."""
        for flow in self._flows.values():
            flow.start_afresh()

    def note_handoff(self, decoder: Rank) -> None:
        """A decoder has answered a request whose KV it should have pulled."""
        if flow := self._flows.get(decoder.endpoint):
            flow.sent[_key(decoder)].handoffs += 1

    def note_answered(self) -> None:
        """A hand-off has gone as the connector says, from its prefill to its first output."""
        self.has_worked = True

    def note_missed(self, endpoint: Endpoint, message: str) -> None:
        self.missed[endpoint] = message

    def note_other_prompt(self, decoder: Endpoint, message: str, now: float) -> None:
        self._other_prompts[decoder.lifecycle.epoch] = message, now

    def other_prompt(self, decoder: Endpoint, now: float) -> str:
        """Say how the decoder's prompt has lately differed from a prefiller's, if it has."""
        if not self._other_prompts:
            return ""
        message, seen_at = self._other_prompts.get(decoder.lifecycle.epoch, ("", now))
        return message if now < seen_at + _REMEMBERED else ""

    def note_working(self, endpoint: Endpoint) -> None:
        if self.missed:
            self.missed.pop(endpoint, None)

    def note_new_connector(self, now: float) -> None:
        """What was seen under another connector says nothing of this one."""
        self.connector_changed_at, self.has_worked = now, False
        self.missed.clear()
        self._flows.clear()

    def look(self, now: float, engines_lag: float, nodes_lag: float) -> None:
        """The lags are how old the counters of an engine, and of a DP proxy's ranks, can be."""
        for node, flow in self._flows.items():
            flow.look(node, now, nodes_lag if node.is_node else engines_lag, self._is_shared)

    def _flow_of(self, node: Endpoint) -> _Flow:
        if (flow := self._flows.get(node)) is None:
            flow = self._flows[node] = _Flow()
            flow.look(node, 0, math.inf)
        return flow


def _key(rank: Rank) -> str:
    """If a DP proxy picks the rank, we know only what all its ranks together were sent."""
    return "" if rank.endpoint.picks_own_ranks else rank.name
