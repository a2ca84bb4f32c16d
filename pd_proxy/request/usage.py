"""Learning a prompt's true size from engines' `usage`, and correcting what the client is told.

A decoder counts the KV that it was handed as cached, and so reports nearly every prompt token.
What a client wants to know, and is billed by, is what the prefiller did not have to compute.
"""

import contextlib

import msgspec

from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Usage
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import Cause, ProxyError
from proxy_core.http.body import RAW_FIELDS
from proxy_core.http.events import edit_payloads, payloads
from proxy_core.http.messages import Reply
from proxy_core.relay.stream import Stream
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.vllm.requests import KV_PARAMS_IN_REPLY, without_kv_params
from proxy_core.vllm.token_ids import count_prompt_ids

_USAGE = msgspec.json.Decoder(Usage)
_NONSENSE = 10**9


def usage_of_reply(reply: bytes) -> Usage:
    """It is empty if the reply has none."""
    try:
        return _USAGE.decode(RAW_FIELDS.decode(reply)["usage"])
    except (ValueError, KeyError, RecursionError):
        return {}


class PromptUsage:
    """What the engines have said about one attempt's prompt. No I/O."""

    __slots__ = (
        "_expected",
        "_of_prefill",
        "_prompt",
        "_rates",
        "_reservation",
        "has_other_prompt",
        "is_counted",
        "tokens",
    )

    def __init__(
        self,
        prompt: Prompt,
        estimate: int,
        reservation: Reservation[Rank],
        rates: TokenRates | None,
    ) -> None:
        """The first true count corrects the decode rank's reservation, and teaches `rates`."""
        self.tokens = estimate  # until an engine has counted them
        self.is_counted = False
        self.has_other_prompt = False  # the decoder's is not the one whose KV it was given
        self._expected = 0  # the tokens that the decoder has yet to confirm
        self._of_prefill: Usage | None = None
        self._prompt, self._reservation, self._rates = prompt, reservation, rates

    @property
    def has_prefill(self) -> bool:
        return self._of_prefill is not None

    @property
    def cached_tokens(self) -> int | None:
        """Those that the prefiller had cached, if it has said."""
        return self._prompt.route.cached_tokens(self._of_prefill or {})

    def note_prefill(self, usage: Usage | None) -> None:
        """Take in what a prefiller has said so far. None means that the decoder gets no KV."""
        self._of_prefill = usage
        if usage:
            self._learn_from(usage)

    def expect_same_prompt(self, output: Reply | Stream) -> None:
        """The decoder has KV that fits only the prefiller's prompt, as their templates may differ.

        This raises ProxyError if the output shows another length. If it shows none yet, the method
        that later corrects the usage does.
        """
        route = self._prompt.route
        self._expected = route.prompt_tokens(self._of_prefill or {})
        if not (self._expected and isinstance(output, Stream)):
            return
        if tokens := count_prompt_ids(output.opening):
            self._confirm(tokens)
        elif route.usage_pattern.search(output.gist):
            for payload in payloads(output.gist):
                self._confirm(route.prompt_tokens(route.usage_in(payload)[0]))

    def correct_events(self, events: bytes) -> bytes:
        if KV_PARAMS_IN_REPLY.search(events):
            events = edit_payloads(events, without_kv_params)
        has_usage = self._prompt.route.usage_pattern.search
        if not has_usage(events):
            return events
        return edit_payloads(events, lambda one: self._with_usage(one) if has_usage(one) else one)

    def correct_reply(self, reply: bytes) -> bytes:
        return self._with_usage(without_kv_params(reply))

    def _confirm(self, tokens: int) -> None:
        if not (tokens and (expected := self._expected)):
            return
        self._expected, self.has_other_prompt = 0, tokens != expected
        if self.has_other_prompt:
            message = (
                f"the prompt has {tokens} tokens on the decoder, and {expected} on the prefiller"
            )
            raise ProxyError(502, message, cause=Cause.STALE)

    def _with_usage(self, reply: bytes) -> bytes:
        """Every other value keeps its bytes, and so does a reply that we cannot read."""
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            fields = RAW_FIELDS.decode(reply)
            if (wrapper := self._prompt.route.usage_wrapper) in fields:
                if (inner := self._with_usage(bytes(fields[wrapper]))) != bytes(fields[wrapper]):
                    return msgspec.json.encode(fields | {wrapper: msgspec.Raw(inner)})
            else:
                usage = _USAGE.decode(fields["usage"])
                if (corrected := self._corrected(usage)) != usage:
                    return msgspec.json.encode(fields | {"usage": corrected})
        return reply

    def _corrected(self, decoders: Usage) -> Usage:
        self._confirm(self._prompt.route.prompt_tokens(decoders))
        self._learn_from(decoders)
        if self._of_prefill is None:
            return decoders
        route = self._prompt.route
        cached = route.cached_tokens(self._of_prefill)
        if route.cached_tokens(decoders) == cached:
            return decoders
        # If the prefiller did not say, the decoder's claim becomes 0.
        return route.with_cached_tokens(decoders, cached or 0)

    def _learn_from(self, usage: Usage) -> None:
        if not 0 < (tokens := self._prompt.route.prompt_tokens(usage)) < _NONSENSE:
            return
        self._reservation.grow(tokens - self.tokens)
        self.tokens, self.is_counted = tokens, True
        if self._rates:
            self._rates.learn(self._prompt, tokens)
            self._rates = None
