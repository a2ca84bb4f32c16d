"""The fields and headers that SGLang adds to the APIs' requests."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from proxy_core import api
from proxy_core.api import CHAT, COMPLETIONS, MESSAGES, NATIVE, RESPONSES
from proxy_core.api.nested import SAMPLING, inner, with_inner
from proxy_core.api.priority import priority_asked_for
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.family.requests import Json, LastLeg, TokenIds
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import DP_RANK, header
from proxy_core.http.patch import NO_CHANGE, Patch

# These name a room, a rank, a peer to dial, another request, or an entry of a cache.
_STEERING = frozenset(
    [
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
        *("routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank", "decode_tp_size"),
        *("encoder_urls", "encoder_handoff", "need_wait_for_mm_inputs", "num_items_assigned"),
        *("http_worker_ipc", "kv_hints", "routing_key", "conversation_id", "received_time"),
        *("rid", "request_id", "session_id", "lora_id", "mm_hashes", "mm_content_hashes"),
        "mm_routing_labels",
    ]
)
_UNSUPPORTED = {
    "lora_path": "name the adapter in `model`",
    "session_params": "send the whole prompt, since this service keeps no sessions",
}
_ID_FIELDS: dict[Route, str] = {
    **dict.fromkeys((COMPLETIONS, CHAT, NATIVE, api.ABORT_REQUEST), "rid"),
    RESPONSES: "request_id",
}
_CUSTOM, _PEER = "custom_params", "supernode_peer"
_MOST_PRIORITY = 2**31 - 1


def check(route: Route, body: RequestBody, max_model_len: Callable[[], float]) -> None:
    """Both legs have the same limits, so a prefiller refuses all that a decoder would."""


def without_transfer_params(body: RequestBody) -> RequestBody:
    for name, cure in _UNSUPPORTED.items():
        if body.raw(name) != NULL:
            raise ProxyError(400, f"`{name}` is not supported: {cure}", name)
    if SAMPLING in body.fields:
        sampling = inner(body, SAMPLING)
        if (plain := _without_peer(sampling)) is not sampling:
            body = with_inner(body, SAMPLING, plain)
    body = _without_peer(body)
    return body if _STEERING.isdisjoint(body.fields) else body.changed({}, drop=_STEERING)


def _without_peer(body: RequestBody) -> RequestBody:
    """An engine would look for the prompt's KV at that peer."""
    if _CUSTOM not in body.fields or _PEER not in (custom := inner(body, _CUSTOM)).fields:
        return body
    return with_inner(body, _CUSTOM, custom.changed({}, drop=[_PEER]))


def _last_patch(leg: LastLeg) -> Patch:
    if not leg.route.runs_model:
        return NO_CHANGE
    patch, model = _priority_patch(leg), leg.body.model
    if leg.route is NATIVE:
        patch |= _native_patch(leg)
    if (key := leg.body.raw("extra_key")) != NULL:
        # SGLang appends an adapter's id to it, so a client could name that adapter's cache.
        patch |= Patch({"extra_key": f"{hashlib.sha256(key).hexdigest()}:"})
    if model and leg.base_models and model not in leg.base_models:
        return patch | _adapter_patch(leg, model)
    return patch


LAST_PATCH: Callable[[LastLeg], Patch] | None = _last_patch


def _native_patch(leg: LastLeg) -> Patch:
    """It reads no header for the rank. With `background`, it would not stop when the leg closes."""
    rank = header(leg.headers, DP_RANK)
    return Patch({"routed_dp_rank": int(rank)} if rank else {}, drop=("model", "background"))


def _priority_patch(leg: LastLeg) -> Patch:
    """With priorities on, a request without one goes last. With them off, it may refuse one."""
    if not leg.traits.priority_sign:
        return Patch(drop=["priority"]) if "priority" in leg.body.fields else NO_CHANGE
    asked_for = priority_asked_for(leg.headers, leg.body)
    priority = leg.traits.priority_sign * max(-_MOST_PRIORITY, min(asked_for, _MOST_PRIORITY))
    if leg.route is MESSAGES:
        return Patch(headers=[(b"x-override-priority", b"%d" % priority)])
    return Patch({"priority": priority})


def _adapter_patch(leg: LastLeg, adapter: str) -> Patch:
    """SGLang would answer any name in `model` from its base model, even an adapter's."""
    route, base = leg.route, leg.base_models[0]
    # It would load again an adapter that has been unloaded.
    if adapter not in leg.model_names:
        raise ProxyError(404, f"the model {adapter!r:.200} does not exist", "model")
    if route is NATIVE:
        return Patch({"lora_path": adapter})
    if route in (COMPLETIONS, CHAT, api.EMBEDDINGS):
        # With a colon in `model`, it takes the adapter from there.
        return Patch({"model": f"{base}:{adapter}"} if ":" in adapter else {"lora_path": adapter})
    if route in (MESSAGES, api.SCORE):
        return Patch({"model": f"{base}:{adapter}"})
    raise ProxyError(400, f"SGLang serves no adapter on {route.path}", "model")


def wants_prompt_logprobs(body: RequestBody) -> bool:
    return is_true(body, "echo") and body.raw("logprobs") != NULL


def with_prompt_logprobs(route: Route, of_prefiller: Json, reply: Json) -> None:
    """Put the prefiller's before the decoder's, which begin with the prefiller's one token."""
    for theirs, ours in zip(of_prefiller["choices"], reply["choices"], strict=True):
        for name, values in ours["logprobs"].items():
            values[:0] = theirs["logprobs"][name][: of_prefiller["usage"]["prompt_tokens"]]


def hides_reasoning(body: RequestBody) -> bool:
    return body.raw("stream_reasoning") != NULL and not is_true(body, "stream_reasoning")


def id_patch(route: Route, request_id: str) -> Patch:
    """It ignores X-Request-Id. On /v1/messages it makes an id of its own."""
    value = f"resp_{request_id}" if route is RESPONSES else request_id
    return Patch({_ID_FIELDS[route]: value} if route in _ID_FIELDS else {}, request_id=request_id)


def one_token_patch(route: Route, body: RequestBody) -> Patch:
    """This is for a prefiller, which stops after one token whatever the limit is."""
    fields = {"stream": False, "store": False} if route is RESPONSES else {"stream": False}
    return Patch(fields, drop=["stream_options"])


def has_token_ids(route: Route) -> bool:
    return route in (CHAT, COMPLETIONS, NATIVE)


def prompt_as_ids(route: Route, ids: TokenIds, beside: Mapping[str, Any]) -> Json:
    if route is NATIVE:
        return {**beside, "input_ids": ids, "text": None}
    return {**beside, "prompt" if route is COMPLETIONS else "input_ids": ids}


def chat_ids_in(body: RequestBody) -> msgspec.Raw:
    return body.raw("input_ids")
