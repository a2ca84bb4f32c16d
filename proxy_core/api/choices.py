"""What completions and chat have in common: replies with `choices`, and a `[DONE]` at the end."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from proxy_core.api.events import Payload
from proxy_core.api.prompt_list import prompts_in
from proxy_core.api.route import ONE_SEQUENCE, Route, Sequences
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.field_values import is_true, positive_number

DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"
IDENTITY = ("id", "created", "request_id")  # one reply has one value for each, in all its events

_STOPS = msgspec.json.Decoder(str | list[str] | None)
_ONE = msgspec.Raw(b"1")
_FILLED_OBJECT = re.compile(rb'\{\s*"')
_OBJECT = re.compile(rb"\{")
_WITH_USAGE = msgspec.Raw(b'{"include_usage":true}')
_MOST_SAMPLES = 16384  # vLLM refuses more, unless it is told otherwise
_FIELDS_OF_SEQUENCES = frozenset(["n", "best_of", "use_beam_search", "prompt_embeds"])


class Choice(msgspec.Struct, gc=False):
    """One choice of a reply or an event."""

    index: int = 0
    finish_reason: str | msgspec.UnsetType | None = msgspec.UNSET
    text: Any = None
    delta: dict[str, Any] | None = None
    message: msgspec.Raw = NULL

    def ids(self) -> list[int] | None:
        """Return its token ids. The API has none, but an engine family may add them."""
        return None

    def matched_stop(self) -> object:
        """Return the stop string that has ended it, if an engine family can tell."""
        return None

    def is_whole(self) -> bool:
        # Some servers never give a finish reason. Otherwise it is null until the choice has ended.
        if self.finish_reason is msgspec.UNSET:
            return self.text not in (None, NULL) or self.message != NULL
        return self.finish_reason is not None


class Chunk(Payload):
    """A reply or an event."""

    choices: list[Choice] | None = None

    def is_opening(self) -> bool:
        for choice in self.choices or ():
            shown = [key for key, value in (choice.delta or {}).items() if value]
            if shown != ["role"] or choice.finish_reason:
                return False
        return bool(self.choices)

    def sequences(self, name: bytes) -> Mapping[int, bool]:
        return {choice.index: bool(choice.finish_reason) for choice in self.choices or ()}

    def whole_sequences(self) -> Mapping[int, bool]:
        return dict(enumerate(map(Choice.is_whole, self.choices or ())))

    def is_only_usage(self) -> bool:
        return self.choices == []


class ChoicesRoute(Route):
    """The base of completions and chat."""

    runs_model = generates = True
    payload, bare_end = Chunk, b""

    def asking_for_usage(self, body: RequestBody) -> Mapping[str, object]:
        options = body.raw("stream_options")
        if _FILLED_OBJECT.match(options):
            if is_true(RequestBody(bytes(options)), "include_usage"):
                return {}
        elif options != NULL and not _OBJECT.match(options):
            return {}  # for the engine to refuse
        # The other option, `continuous_usage_stats`, has no effect without this one.
        return {"stream_options": _WITH_USAGE}

    def sequences(self, body: RequestBody) -> Sequences:
        prompts = self.count_prompts(body)
        if prompts <= 1 and _FIELDS_OF_SEQUENCES.isdisjoint(body.fields):
            return ONE_SEQUENCE
        embeds, unsplittable_field = len(prompts_in(body.raw("prompt_embeds"))), ""
        if body.raw("use_beam_search") not in (NULL, FALSE):
            unsplittable_field = "use_beam_search"
        elif body.raw("best_of") not in (NULL, _ONE, body.raw("n")):
            unsplittable_field = "best_of"
        elif embeds and prompts + embeds > 1:
            unsplittable_field = "prompt_embeds"
        n = positive_number(body, "n")
        samples = 1 if body.raw("n") in (NULL, _ONE) else n if n > 1 else math.inf
        width = max(1, n, positive_number(body, "best_of"))
        count = max(1, prompts + embeds) * min(width, _MOST_SAMPLES)
        return Sequences(max(1, prompts), samples, unsplittable_field, count)


def stop_strings(body: RequestBody) -> list[str]:
    """Raises ValueError if the request's are not strings."""
    stops = _STOPS.decode(body.raw("stop"))
    return [stops] if isinstance(stops, str) else stops or []
