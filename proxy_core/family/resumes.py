"""Which requests give the same reply when they are continued from their token ids. No I/O.

A field that a family does not list may depend on where the output began, so its request is not
resumed. docs/failures.md gives the reason for each of the well-known ones.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from enum import Enum, auto
from typing import ClassVar

import msgspec

from proxy_core.api.choices import stop_strings
from proxy_core.api.notes import Kind
from proxy_core.api.route import Route
from proxy_core.family.requests import RETURN_TOKEN_IDS, Json
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.decoding import ANY_JSON, decode, decode_or_none
from proxy_core.http.field_values import is_true

ANY_VALUE = frozenset(
    [
        # These make the prompt, which is then known by its ids.
        *("prompt", "messages", "chat_template_kwargs", "reasoning_effort"),
        # These see one token at a time.
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "stop_token_ids", "ignore_eos"),
        "skip_special_tokens",
        # These are adjusted for the continuation.
        *("max_tokens", "max_completion_tokens", "min_tokens", "stream_options"),
        RETURN_TOKEN_IDS,
        # These are labels, or do not touch the text.
        *("model", "stream", "user", "priority", "cache_salt", "metadata", "store"),
        *("service_tier", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
        "parallel_tool_calls",
    ]
)
# With these, it depends on where the stream is cut. `grammar_of` says how.
WITH_PARSERS = frozenset(["tools", "tool_choice", "response_format"])
# What clients send for a feature that they do not use.
DEFAULTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), (0,)),
    "echo": (False,),
    "tools": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}
_LONGEST_DEFAULT = _LONGEST_NAME = 64
# About a million tokens. The decoder sends a prompt's ids in one event, which we must hold.
_LARGEST_BODY = 2**22
# A resume may ask the tokenizer once for each character of the longest stop string.
_LONGEST_STOP, _MOST_STOPS = 64, 64
_ASKING_FOR_IDS = {RETURN_TOKEN_IDS: True}


class _Function(msgspec.Struct, gc=False):
    strict: bool | None = None


class _Tool(msgspec.Struct, gc=False):
    function: _Function | None = None


_TOOLS = msgspec.json.Decoder(list[_Tool] | None)


class Grammar(Enum):
    """What a grammar constrains. On a new engine it starts again at its root."""

    NOTHING = auto()
    CALLS = auto()  # the text before the first tool call is free
    ALL_BUT_REASONING = auto()


class ResumeRules:
    """A family's subclass adds its engines' own fields to the tables above."""

    # The keys under which a choice has its token ids, and the stop string that has ended it.
    TOKEN_IDS = "token_ids"
    MATCHED_STOP: str
    # Whether it always hides the last characters, in case they become a stop string. Otherwise it
    # delays whole events, with their ids.
    HIDES_TEXT_FOR_STOPS: bool
    # Whether it may show the start of a token that ends inside a character.
    SHOWS_PART_OF_TOKEN: bool

    any_value: Set[str] = ANY_VALUE
    with_parsers: Set[str] = WITH_PARSERS
    defaults: ClassVar[Mapping[str, tuple[object, ...]]] = DEFAULTS

    def __init__(self, has_token_ids: Callable[[Route], bool]) -> None:
        self._has_token_ids = has_token_ids

    def asking_for_ids(self, route: Route) -> Mapping[str, object]:
        """Return the fields with which a stream gives the ids of its prompt and its output."""
        return _ASKING_FOR_IDS

    def ids_come_last(self, route: Route) -> bool:
        """Say whether it gives them only at its end, so that only a planned cut can be resumed."""
        return False

    def fields_to_go_on(self, route: Route, body: RequestBody, state: Kind) -> Json:
        """Return those that make a new parser go on with what the client was shown last."""
        return {}

    def is_resumable(self, route: Route, body: RequestBody) -> bool:
        """Say whether a stream can go on from the ids of its prompt and its output so far."""
        return is_true(body, "stream") and not self.why_not_resumable(route, body)

    def why_not_resumable(self, route: Route, body: RequestBody) -> str:
        """Say what stands in the way, for the log. It names a field, but never quotes a value."""
        if not self._has_token_ids(route):
            return f"{route.path} has no token ids"
        if why := self.why_too_large(body):
            return why
        obstacles = self._obstacles(route, body)
        return f"it sets `{min(obstacles)[:_LONGEST_NAME]}`" if obstacles else ""

    def why_too_large(self, body: RequestBody) -> str:
        return f"its body is over {_LARGEST_BODY} bytes" if body.size > _LARGEST_BODY else ""

    def needs_prompt_text(self, body: RequestBody) -> bool:
        """Say whether the reply could differ if the prompt came as ids, as it does with `echo`."""
        return True

    def grammar_of(self, body: RequestBody) -> Grammar:
        if not all(self._is_default(name, body) for name in self.with_parsers - {"tools"}):
            return Grammar.ALL_BUT_REASONING
        try:
            tools = decode(_TOOLS, body.raw("tools")) or ()
        except ValueError:
            return Grammar.CALLS
        is_strict = any(tool.function and tool.function.strict for tool in tools)
        is_limited_to_one = tools and body.raw("parallel_tool_calls") == FALSE
        return Grammar.CALLS if is_strict or is_limited_to_one else Grammar.NOTHING

    # Only a chat whose events have ids can be cut inside a call, and needs these two.

    def derender_fields(
        self,
        chat: msgspec.Raw,
        prompt: msgspec.Raw,
        earlier: Sequence[list[int]],
        call_ids: Sequence[str],
        ids: list[int],
        finish_reason: str | None,
    ) -> Json:
        """Ask for the delta of `ids`, after the parser has been fed each list in `earlier`."""
        raise NotImplementedError

    def derendered_delta(self, answer: bytes) -> Json:
        """Return the delta as the chat route would write it. Raises ValueError."""
        raise NotImplementedError

    def _obstacles(self, route: Route, body: RequestBody) -> list[str]:
        return self._harmful(body, self.with_parsers if route.has_parsers else frozenset())

    def _harmful(self, body: RequestBody, allowed: Set[str]) -> list[str]:
        names = body.fields.keys() - self.any_value - allowed
        return [name for name in names if not self._is_harmless(name, body)]

    def _is_harmless(self, name: str, body: RequestBody) -> bool:
        if body.raw(name) == NULL:
            return True
        if name == "stop":
            return _has_short_stops(body)
        if name in ("seed", "sampling_seed"):
            # A new engine would start the random sequence again. Greedy sampling does not use it.
            return _small_value(body.raw("temperature")) == 0
        if name == "logprobs":
            # On completions, 0 asks for them.
            return _small_value(body.raw(name)) is False
        return self._is_default(name, body)

    def _is_default(self, name: str, body: RequestBody) -> bool:
        raw = body.raw(name)
        return raw == NULL or _small_value(raw) in self.defaults.get(name, ())


def extend_spans(weight_versions: list[Json] | None, earlier_tokens: int) -> None:
    """A stream is resumed only on the same weights, so the first span covers the earlier legs."""
    for number, span in enumerate(weight_versions or ()):
        span["start"] += earlier_tokens if number else 0
        span["end"] += earlier_tokens


def _has_short_stops(body: RequestBody) -> bool:
    # JSON can take twelve bytes for a character.
    if len(body.raw("stop")) > 12 * _LONGEST_STOP * _MOST_STOPS:
        return False
    try:
        stops = stop_strings(body)
    except ValueError:
        return False
    return len(stops) <= _MOST_STOPS and all(0 < len(stop) <= _LONGEST_STOP for stop in stops)


def _small_value(raw: msgspec.Raw) -> object:
    return decode_or_none(ANY_JSON, raw) if len(raw) <= _LONGEST_DEFAULT else None
