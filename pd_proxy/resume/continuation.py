"""The request that carries on from a cut, and the end of a stream that needs none. No I/O."""

from typing import Any

import msgspec

from pd_proxy.resume.plan import CannotResume, Original
from pd_proxy.resume.prompt_ids import PromptIds
from pd_proxy.resume.transcript import Checkpoint
from proxy_core.api.choices import DONE_EVENT
from proxy_core.api.notes import Kind
from proxy_core.family.requests import Json
from proxy_core.http.body import RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.events import as_event
from proxy_core.http.field_values import whole_number


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


_OPTIONS = msgspec.json.Decoder(_StreamOptions | None, strict=False)


def continuation(
    original: Original, prompt: PromptIds, output: list[int], state: Kind
) -> RequestBody:
    route, body, family = original
    try:
        stated = route.stated_limit(body)
        least = whole_number(route.sampling(body), route.minimum_field)
    except ValueError:
        raise CannotResume("we cannot read its token limits") from None
    put: dict[str, Any] = {route.minimum_field: max(0, least - len(output))} if least else {}
    if stated:
        name, limit = stated
        if limit <= len(output):
            raise CannotResume("it has reached its token limit without a finish reason")
        put[name] = limit - len(output)
    body = route.with_sampling(body, put)
    put = family.requests.prompt_as_ids(
        route, prompt.followed_by(output), family.resumes.fields_to_go_on(route, body, state)
    )
    return body.changed({name: _as_json(value) for name, value in put.items()})


def _as_json(value: object) -> msgspec.Raw:
    if isinstance(value, msgspec.Raw):
        return value
    # The encoder's own buffer can be half as large again, and this one lasts as long as the stream.
    return msgspec.Raw(bytes(memoryview(msgspec.json.encode(value))))


def last_events(
    original: RequestBody, checkpoint: Checkpoint, made: int, reasoning_tokens: int | None
) -> bytes:
    """Return what follows the finish reason in a reply of `made` tokens."""
    options = decode_or_none(_OPTIONS, original.raw("stream_options"))
    if checkpoint.has_usage or not (options and options.include_usage):
        return DONE_EVENT
    usage = counts(len(checkpoint.prompt), made)
    if reasoning_tokens is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return as_event(checkpoint.envelope | {"choices": [], "usage": usage}) + DONE_EVENT


def counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "total_tokens": total, "completion_tokens": completion}
