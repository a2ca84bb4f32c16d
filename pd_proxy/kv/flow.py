"""Noticing a decoder that computes the prompts whose KV it should have pulled. No I/O.

Such a decoder gives right answers, so only its own counters show the fault. We accuse a rank when
it has answered several hand-offs, has pulled no token at all, and has computed more than it had to.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.family.gauges import PromptTokens

_HANDOFFS_NEEDED = 3
_REMEMBERED = 600.0


@dataclass(slots=True)
class _Sent:
    handoffs: int = 0  # that it has answered
    to_compute: int = 0  # tokens that no prefiller has computed for it


@dataclass(slots=True)
class _Since:
    """How things stood when a rank was last seen to pull."""

    counts: PromptTokens
    sent: _Sent
    is_due_at: float = math.inf  # by when its counters must show a pull


class KvFlow:
    """Compares what we have sent each decode rank with what its counters say."""

    def __init__(self) -> None:
        # The names of each decoder's ranks that do not pull.
        self.not_pulling: WeakKeyDictionary[Endpoint, list[str]] = WeakKeyDictionary()
        # What went wrong with an endpoint's latest hand-off, if that did not come about.
        self.missed: WeakKeyDictionary[Endpoint, str] = WeakKeyDictionary()
        # How a decoder's prompt has differed from its prefiller's, and when.
        self._other_prompts: WeakKeyDictionary[Epoch, tuple[str, float]] = WeakKeyDictionary()
        self.connector_changed_at = -math.inf
        # Until a hand-off has worked, the engines may have a connector that cannot prefill locally.
        self.has_worked = False
        self._sent: WeakKeyDictionary[Endpoint, defaultdict[str, _Sent]] = WeakKeyDictionary()
        self._since: WeakKeyDictionary[Endpoint, dict[str, _Since]] = WeakKeyDictionary()

    @property
    def doubts_connector(self) -> bool:
        """Whether hand-offs have been tried, and none has gone as the connector says."""
        return not self.has_worked and bool(self.missed)

    def note_sent(self, rank: Rank, to_compute: int) -> None:
        node = rank.endpoint
        if (sent := self._sent.get(node)) is None:
            sent = self._sent[node] = defaultdict(_Sent)
            self._since[node] = {}
            self._look_at(node, 0, math.inf)
        sent[_key(rank)].to_compute += to_compute

    def note_handoff(self, decoder: Rank) -> None:
        """A decoder has answered a request whose KV it should have pulled."""
        if sent := self._sent.get(decoder.endpoint):
            sent[_key(decoder)].handoffs += 1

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
        for table in (self.not_pulling, self.missed, self._sent, self._since):
            table.clear()

    def look(self, now: float, engines_lag: float, nodes_lag: float) -> None:
        """The lags are how old the counters of an engine, and of a DP proxy's ranks, can be."""
        for node in list(self._sent):
            self._look_at(node, now, nodes_lag if node.is_node else engines_lag)

    def _look_at(self, node: Endpoint, now: float, lag: float) -> None:
        before, after, accused = self._since[node], {}, []
        # A DP proxy that picks gives its ranks a request each in turn.
        sharers = len(node.ranks) if node.picks_own_ranks else 1
        for rank in node.ranks:
            if not (counts := node.prompt_tokens.get(rank.name)):
                continue
            sent, since = self._sent[node][_key(rank)], before.get(rank.name)
            if not since or counts.pulled != since.counts.pulled or counts < since.counts:
                since = _Since(counts, replace(sent))
            after[rank.name] = since
            if sent.handoffs - since.sent.handoffs >= _HANDOFFS_NEEDED * sharers:
                since.is_due_at = min(since.is_due_at, now + lag)
            its_own = (sent.to_compute - since.sent.to_compute) / sharers
            if now >= since.is_due_at and counts.since(since.counts).computed > its_own:
                accused.append(rank.name)
        self._since[node], self.not_pulling[node] = after, accused


def _key(rank: Rank) -> str:
    """If a DP proxy picks the rank, we know only what all its ranks together were sent."""
    return "" if rank.endpoint.picks_own_ranks else rank.name
