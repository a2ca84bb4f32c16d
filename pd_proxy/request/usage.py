"""Learning a prompt's true size from engines' `usage`, and correcting what the client is told.

A decoder counts the KV that it was handed as cached, and so reports nearly every prompt token.
What a client wants to know, and is billed by, is what the prefiller did not have to compute.
"""

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event, Usage
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import Cause, ProxyError
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.token_rates import TokenRates

_NONSENSE = 10**9


class PromptUsage(Filter):
    """What the engines have said about one attempt's prompt. No I/O."""

    is_counted = False
    has_other_prompt = False  # the decoder's is not the one whose KV it was given
    final: Usage | None = None  # the decoder's, once the reply is whole
    _expected = 0  # the tokens that the decoder has yet to confirm
    has_prefill = False
    cached_tokens: int | None = None  # those that the prefiller had cached, if it has said
    _tokens_of_prefill = 0
    _is_compared = _trusts_decoder = False

    def __init__(
        self,
        route: Route,
        prompt: Prompt,
        estimate: int,
        reservation: Reservation[Rank],
        rates: TokenRates | None,
    ) -> None:
        """The first true count corrects the decode rank's reservation, and teaches `rates`."""
        self.tokens = estimate  # until an engine has counted them
        self._route = route  # of the prefill, and of the events that this filter sees
        self._prompt, self._reservation, self._rates = prompt, reservation, rates

    def note_prefill(self, usage: Usage | None) -> None:
        """Take in what a prefiller has said so far. None means that the decoder gets no KV."""
        self.has_prefill, self.cached_tokens, self._tokens_of_prefill = usage is not None, None, 0
        if usage:
            self.cached_tokens = self._route.cached_tokens(usage)
            self._tokens_of_prefill = self._route.prompt_tokens(usage)
            self._learn(self._tokens_of_prefill)
            # Where the legs overlap, the prefiller's reply may follow the first token.
            self._expected = self._tokens_of_prefill if self._is_compared else 0

    def trust_decoder(self) -> None:
        """Its count of cached tokens is the prefiller's already."""
        self._trusts_decoder = True

    def expect_same_prompt(self, opening: list[Event]) -> None:
        """The decoder has KV that fits only the prefiller's prompt, as their templates may differ.

        This raises ProxyError if the events show another length. If they show none yet, the filter
        does when it sees the usage.
        """
        prompt_tokens = self._route.prompt_tokens
        self._expected, self._is_compared = self._tokens_of_prefill, True
        for event in opening:
            if self._expected:
                self._confirm(event.prompt_id_count or prompt_tokens(event.usage))

    def on_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            if not event.usage:
                continue
            if event.parsed and event.parsed.is_only_usage():
                self.on_reply(event)
            # With `continuous_usage_stats` every token has a usage, but says nothing of the cache.
            elif event.name or self._route.cached_tokens(event.usage) is not None:
                self._correct(event)
        return events

    def on_reply(self, reply: Event) -> None:
        self._correct(reply)
        self.final = reply.usage

    def _correct(self, reply: Event) -> None:
        route = self._route
        tokens = route.prompt_tokens(reply.usage)
        if self._expected:
            self._confirm(tokens)
        if tokens != self.tokens or not self.is_counted:
            self._learn(tokens)
        if self._trusts_decoder:
            return
        if self.has_prefill and route.cached_tokens(reply.usage) != (cached := self.cached_tokens):
            # If the prefiller did not say, the decoder's claim becomes 0.
            reply.set_usage(route.with_cached_tokens(reply.usage, cached or 0))

    def _confirm(self, tokens: int) -> None:
        if not tokens:
            return
        expected = self._expected
        self._expected, self.has_other_prompt = 0, tokens != expected
        if self.has_other_prompt:
            message = (
                f"the prompt has {tokens} tokens on the decoder, and {expected} on the prefiller"
            )
            raise ProxyError(502, message, cause=Cause.STALE)

    def _learn(self, tokens: int) -> None:
        if not 0 < tokens < _NONSENSE:
            return
        if tokens != self.tokens:
            self._reservation.grow(tokens - self.tokens)
        self.tokens, self.is_counted = tokens, True
        if self._rates:
            self._rates.learn(self._prompt, tokens)
            self._rates = None
