"""What the front door needs to know about a request, and what it takes out of one."""

import re
from typing import Any

import msgspec

from proxy_core.body import NULL, RequestBody, decode_client_json
from proxy_core.relay.http import Parts

KV_PARAMS = "kv_transfer_params"
# These make an engine dial any host that they name.
_STEERING_FIELDS = (KV_PARAMS, "ec_transfer_params")
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_OBJECT = re.compile(rb"\{")
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


def without_steering(body: RequestBody) -> RequestBody:
    put = {}
    # vLLM merges `vllm_xargs` into the same table that its connectors read.
    if _OBJECT.match(body.raw("vllm_xargs")):
        extras = RequestBody.parse(bytes(body.raw("vllm_xargs")))
        if _steers(extras):
            put["vllm_xargs"] = msgspec.Raw(b"".join(extras.edited({}, drop=_STEERING_FIELDS)))
    if not put and not _steers(body):
        return body
    return RequestBody(b"".join(body.edited(put, drop=_STEERING_FIELDS)))


def is_one_sequence(body: RequestBody) -> bool:
    """False if the engine might run more than one prompt or sample for this request."""
    # Compared as text, because the engine also takes "2" and 2.0 for a number.
    one_sample = all(body.raw(name) in (NULL, msgspec.Raw(b"1")) for name in ("n", "best_of"))
    no_beams = body.raw("use_beam_search") in (NULL, msgspec.Raw(b"false"))
    prompts = sum(_prompt_count(body.raw(name)) for name in ("prompt", "prompt_embeds"))
    return one_sample and no_beams and prompts <= 1


def prefill_body(body: RequestBody, extra: dict[str, Any]) -> Parts:
    """The same prompt, asking for exactly one token and no stream."""
    # With `min_tokens`, an immediate end of text cannot lose the KV parameters.
    put = {"max_tokens": 1, "min_tokens": 1, "stream": False, **extra}
    if "max_completion_tokens" in body.fields:
        put["max_completion_tokens"] = 1
    return body.edited(put, drop=("stream_options",))


def _steers(body: RequestBody) -> bool:
    return any(name in body.fields for name in _STEERING_FIELDS)


def _prompt_count(field: msgspec.Raw) -> int:
    if field == NULL:
        return 0
    # A list that starts with a number is one prompt, in token ids.
    return len(decode_client_json(_ITEMS, field)) if _LIST_OF_PROMPTS.match(field) else 1
