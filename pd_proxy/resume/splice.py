"""The request that carries on from a cut, and the joining of its stream to the first. No I/O."""

from typing import Any

import msgspec

from pd_proxy.resume.transcript import Checkpoint, Json, is_plain
from proxy_core.api.choices import DONE, DONE_EVENT
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.events import as_event, payloads
from proxy_core.http.field_values import whole_number

_OBJECT = msgspec.json.Decoder(Json)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


_OPTIONS = msgspec.json.Decoder(_StreamOptions | None, strict=False)


def continuation(route: Route, original: RequestBody, checkpoint: Checkpoint) -> RequestBody | None:
    made, prompt = len(checkpoint.output), checkpoint.prompt + checkpoint.output
    try:
        stated, least = route.stated_limit(original), whole_number(original, "min_tokens")
    except ValueError:
        return None
    put: dict[str, Any] = {"min_tokens": max(0, least - made)} if least else {}
    put |= route.prompt_fields(prompt)
    if stated:
        name, limit = stated
        if limit <= made:
            return None
        put[name] = limit - made
    return original.changed(put)


def missing_end(original: RequestBody, checkpoint: Checkpoint) -> bytes:
    """Return the last events of a stream that was cut after its finish reason."""
    try:
        options = _OPTIONS.decode(original.raw("stream_options"))
    except ValueError:
        options = None
    if checkpoint.has_usage or not (options and options.include_usage):
        return DONE_EVENT
    usage = _counts(len(checkpoint.prompt), len(checkpoint.output))
    return as_event(checkpoint.envelope | {"choices": [], "usage": usage}) + DONE_EVENT


class Splice:
    """Rewrites a continuation's events so that they look like the rest of the first stream."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._envelope = {k: v for k, v in checkpoint.envelope.items() if k in ("id", "created")}
        self._expected_prompt: list[int] | None = checkpoint.prompt + checkpoint.output
        self._prompt_tokens, self._made = len(checkpoint.prompt), len(checkpoint.output)

    def adapt(self, events: bytes) -> bytes:
        """Raises ProxyError if the new decoder is not carrying on from where the last one was."""
        try:
            return b"".join(map(self._adapt, payloads(events)))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise _unfaithful("sent an event that we cannot read") from None

    def _adapt(self, payload: bytes) -> bytes:
        if payload == DONE:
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
