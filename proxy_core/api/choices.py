"""What completions and chat have in common: replies with `choices`, and a `[DONE]` at the end."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from proxy_core.api.prompt_list import prompts_in
from proxy_core.api.route import Progress, Route, Sequences
from proxy_core.errors import ProxyError
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.events import Event
from proxy_core.http.field_values import is_true, whole_number
from proxy_core.vllm import aborts
from proxy_core.vllm.sifting import sift_choice

DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"

_STOPS = msgspec.json.Decoder(str | list[str] | None)
_ONE = msgspec.Raw(b"1")
_ABSENT = msgspec.Raw()
_FILLED_OBJECT = re.compile(rb'\{\s*"')
_OBJECT = re.compile(rb"\{")
_WITH_USAGE = msgspec.Raw(b'{"include_usage":true}')
_FINISH = re.compile(rb'finish_reason"\s*:\s*"')
# No model's context is shorter, so most requests need no look at the engines.
_SHORTEST_CONTEXT = 32


class _Choice(msgspec.Struct):
    index: int = 0
    finish_reason: str | msgspec.UnsetType | None = msgspec.UNSET
    stop_reason: Any = None
    text: msgspec.Raw = _ABSENT
    message: msgspec.Raw = _ABSENT


class _Reply(msgspec.Struct):
    error: Any = None
    choices: list[_Choice] = []


_REPLY = msgspec.json.Decoder(_Reply)


class ChoicesRoute(Route):
    """The base of completions and chat."""

    runs_model = generates = True
    streams_token_ids = True
    sift = staticmethod(sift_choice)
    # With `continuous_usage_stats` every token has a `usage`, but only the last is worth a parse.
    usage_pattern = re.compile(rb'"c(?:ached_tokens"|hoices": ?\[\])')

    def check(self, body: RequestBody, max_model_len: Callable[[], float]) -> None:
        # A prefill leg replaces these fields, so a prefiller never sees what is wrong with them.
        if body.raw("stream") in (NULL, FALSE) and _FILLED_OBJECT.match(body.raw("stream_options")):
            message = "Stream options can only be defined when `stream=True`."
            raise ProxyError(400, message, "stream_options")
        try:
            stated, least = self.stated_limit(body), whole_number(body, "min_tokens")
        except ValueError:
            return  # vLLM reads a few more spellings than we do
        if stated is None:
            return
        name, limit = stated
        # With `echo`, 0 asks for the prompt alone.
        if limit < 1 - is_true(body, "echo"):
            raise ProxyError(400, f"{name} must be at least 1, got {limit}.", name)
        if least and least > limit:
            message = f"min_tokens must be less than or equal to {name}={limit}, got {least}."
            raise ProxyError(400, message, "min_tokens")
        if limit > _SHORTEST_CONTEXT and limit > (most := max_model_len()):
            raise ProxyError(
                400, f"{name}={limit} cannot be greater than max_model_len={most}.", name
            )

    def asking_for_usage(self, body: RequestBody) -> RequestBody:
        if not is_true(body, "stream"):
            return body
        options = body.raw("stream_options")
        if _FILLED_OBJECT.match(options):
            if is_true(RequestBody(bytes(options)), "include_usage"):
                return body
        elif options != NULL and not _OBJECT.match(options):
            return body  # for the engine to refuse
        # The other option, `continuous_usage_stats`, has no effect without this one.
        return body.changed({"stream_options": _WITH_USAGE})

    def count_prompts(self, body: RequestBody) -> int:
        return 1

    def sequences(self, body: RequestBody) -> Sequences:
        prompts, embeds = self.count_prompts(body), len(prompts_in(body.raw("prompt_embeds")))
        unsplittable_field = ""
        if body.raw("use_beam_search") not in (NULL, FALSE):
            unsplittable_field = "use_beam_search"
        elif body.raw("best_of") not in (NULL, _ONE, body.raw("n")):
            unsplittable_field = "best_of"
        elif embeds and prompts + embeds > 1:
            unsplittable_field = "prompt_embeds"
        return Sequences(max(1, prompts), body.raw("n") in (NULL, _ONE), unsplittable_field)

    def read_reply(self, reply: bytes, request: RequestBody) -> Sequence[Progress]:
        whole = _REPLY.decode(reply)
        if whole.error:
            raise ValueError("the reply is an error")
        return [_progress(choice, _is_whole(choice), request) for choice in whole.choices]

    def may_end_in(self, events: bytes) -> bool:
        return bool(_FINISH.search(events)) or DONE in events or b'"error"' in events

    def read_event(self, event: Event, request: RequestBody) -> Sequence[Progress]:
        try:
            choices = _REPLY.decode(event.payload).choices
        except (ValueError, RecursionError):
            return ()
        return [_progress(choice, bool(choice.finish_reason), request) for choice in choices]

    def is_bare_end(self, event: Event) -> bool:
        return event.payload == DONE


def _progress(choice: _Choice, is_finished: bool, request: RequestBody) -> Progress:
    abort = aborts.of_choice(choice.finish_reason, choice.stop_reason, request.raw("stop"))
    return Progress(is_finished, abort, choice.index)


def _is_whole(choice: _Choice) -> bool:
    # Some servers never give a finish reason. vLLM's is null until the choice has ended.
    if choice.finish_reason is msgspec.UNSET:
        return bool(choice.text or choice.message)
    return choice.finish_reason is not None


def stop_strings(body: RequestBody) -> list[str]:
    """Raises ValueError if the request's are not strings."""
    stops = _STOPS.decode(body.raw("stop"))
    return [stops] if isinstance(stops, str) else stops or []
