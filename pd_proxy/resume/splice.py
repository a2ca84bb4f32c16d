"""The request that carries on from a cut, and making its events pass for the first's. No I/O."""

from typing import Any

import msgspec

from pd_proxy.request.legs import KV_PARAMS
from pd_proxy.resume.transcript import Json, Progress, is_plain
from proxy_core.api import COMPLETIONS
from proxy_core.api.token_limit import stated_limit
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.events import DONE_EVENT, as_event, payloads
from proxy_core.http.field_values import whole_number

_OBJECT = msgspec.json.Decoder(Json)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


_OPTIONS = msgspec.json.Decoder(_StreamOptions | None, strict=False)


def continuation(path: str, original: RequestBody, progress: Progress) -> RequestBody | None:
    made, prompt = len(progress.output), progress.prompt + progress.output
    try:
        stated, least = stated_limit(path, original), whole_number(original, "min_tokens")
    except ValueError:
        return None
    put: dict[str, Any] = {"min_tokens": max(0, least - made)} if least else {}
    if path == COMPLETIONS:
        put["prompt"] = prompt
    else:
        # A chat takes its ids here, in place of rendering its messages.
        put[KV_PARAMS] = {"prompt_token_ids": prompt}
    if stated:
        name, limit = stated
        if limit <= made:
            return None
        put[name] = limit - made
    return original.changed(put)


def missing_end(original: RequestBody, progress: Progress) -> bytes:
    """The last events of a stream that was cut after its finish reason."""
    try:
        options = _OPTIONS.decode(original.raw("stream_options"))
    except ValueError:
        options = None
    if progress.has_usage or not (options and options.include_usage):
        return DONE_EVENT
    usage = _counts(len(progress.prompt), len(progress.output))
    return as_event(progress.envelope | {"choices": [], "usage": usage}) + DONE_EVENT


class Splice:
    def __init__(self, progress: Progress) -> None:
        self._envelope = {k: v for k, v in progress.envelope.items() if k in ("id", "created")}
        self._expected_prompt: list[int] | None = progress.prompt + progress.output
        self._prompt_tokens, self._made = len(progress.prompt), len(progress.output)

    def adapt(self, events: bytes) -> bytes:
        """Raises ProxyError if the new decoder is not carrying on from where the last one was."""
        try:
            return b"".join(map(self._adapt, payloads(events)))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise _unfaithful("sent an event that we cannot read") from None

    def _adapt(self, payload: bytes) -> bytes:
        if payload == b"[DONE]":
            return DONE_EVENT
        event = _OBJECT.decode(payload) | self._envelope
        choices = event["choices"]
        if self._expected_prompt is not None:
            holder = event if "prompt_token_ids" in event else choices[0]
            if holder.get("prompt_token_ids") != self._expected_prompt:
                raise _unfaithful("did not take the token ids that we sent it")
            holder["prompt_token_ids"] = self._expected_prompt = None
        for choice in choices:
            if not is_plain(choice):
                raise _unfaithful("reads the rest as reasoning or as a tool call")
            opens_chat = choice.get("delta", {}).pop("role", None)
            if opens_chat and not (choice.get("token_ids") or choice.get("finish_reason")):
                return b""
        if usage := event.get("usage"):
            usage |= _counts(self._prompt_tokens, self._made + usage["completion_tokens"])
            if details := usage.get("prompt_tokens_details"):
                # These are about the longer prompt, which is none of the client's.
                details |= dict.fromkeys(
                    details.keys() & {"cached_tokens", "created_cache_tokens"}, 0
                )
        return as_event(event)


def _counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "total_tokens": total, "completion_tokens": completion}


def _unfaithful(what: str) -> ProxyError:
    return ProxyError(502, f"the stream was cut, and the decoder that was to continue it {what}")
