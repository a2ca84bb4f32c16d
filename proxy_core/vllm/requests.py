"""The fields and headers that vLLM adds to the APIs' requests."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from proxy_core.api import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES
from proxy_core.api.events import Event
from proxy_core.api.nested import SAMPLING, inner, with_inner
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.family.requests import Json, LastLeg, TokenIds
from proxy_core.http.body import FALSE, NULL, RAW_FIELDS, RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.field_values import is_true, whole_number
from proxy_core.http.patch import Patch

KvParams = dict[str, Any] | msgspec.Raw | None

LAST_PATCH: Callable[[LastLeg], Patch] | None = None  # our API is vLLM's
_KV_PARAMS = "kv_transfer_params"
# These make an engine dial any host that they name.
_TRANSFER_FIELDS = (_KV_PARAMS, "ec_transfer_params")
_OBJECT, _FILLED_OBJECT = re.compile(rb"\{"), re.compile(rb'\{\s*"')
_EXTRA_ARGS = "extra_args"
_PROMPT_LOGPROBS = ("prompt_logprobs", "prompt_logprob_token_ids")
_NONE = msgspec.Raw(b'"none"')
# No model's context is shorter, so most requests need no look at the engines.
_SHORTEST_CONTEXT = 32


class _Thinking(msgspec.Struct, gc=False):
    type: str = ""


_THINKING = msgspec.json.Decoder(_Thinking)


class _Lease(msgspec.Struct):
    remote_lease_extension: float | None = None
    remote_blocks_expiry_time: float | None = None
    remote_kv_lease_duration: float | None = None  # vllm-ascend's


_LEASE = msgspec.json.Decoder(_Lease)


def check(route: Route, body: RequestBody, max_model_len: Callable[[], float]) -> None:
    if route is GENERATE:
        _check_limits(route, body, lambda: math.inf)  # here, vLLM lowers a limit that is too high
    if route not in (COMPLETIONS, CHAT):
        return
    # A prefill leg replaces these fields, so a prefiller never sees what is wrong with them.
    if body.raw("stream") in (NULL, FALSE) and _FILLED_OBJECT.match(body.raw("stream_options")):
        message = "Stream options can only be defined when `stream=True`."
        raise ProxyError(400, message, "stream_options")
    _check_limits(route, body, max_model_len)


def _check_limits(route: Route, body: RequestBody, max_model_len: Callable[[], float]) -> None:
    try:
        stated, least = route.stated_limit(body), whole_number(route.sampling(body), "min_tokens")
    except ValueError:
        return  # vLLM reads a few more spellings than we do
    if stated is None:
        return
    name, limit = stated
    # With `echo`, 0 asks for the prompt alone.
    if limit < 0 or (limit == 0 and not is_true(body, "echo")):
        raise ProxyError(400, f"{name} must be at least 1, got {limit}.", name)
    if least and least > limit:
        message = f"min_tokens must be less than or equal to {name}={limit}, got {least}."
        raise ProxyError(400, message, "min_tokens")
    if limit > _SHORTEST_CONTEXT and limit > (most := max_model_len()):
        raise ProxyError(400, f"{name}={limit} cannot be greater than max_model_len={most}.", name)


def hides_reasoning(body: RequestBody) -> bool:
    # vLLM 0.18 also hides the reasoning of a request that has asked for none.
    return body.raw("reasoning_effort") == _NONE or (
        body.raw("include_reasoning") != NULL and not is_true(body, "include_reasoning")
    )


def id_patch(route: Route, request_id: str) -> Patch:
    # vLLM ignores X-Request-Id on /v1/responses.
    fields = {"request_id": f"resp_{request_id}"} if route is RESPONSES else {}
    return Patch(fields, request_id=request_id)


def one_token_patch(route: Route, body: RequestBody) -> Patch:
    # If the text ended at once, the engine would not keep the KV. On /v1/responses, only vLLM 0.36
    # and later have `min_tokens` to prevent that.
    fields: Json = {"max_tokens": 1, "min_tokens": 1}
    if route is RESPONSES:
        fields = {"max_output_tokens": 1, "ignore_eos": True, "store": False}
    elif route is GENERATE:
        fields = {SAMPLING: route.with_sampling(body, fields, drop=["n"]).raw(SAMPLING)}
    fields |= dict.fromkeys(body.fields.keys() & {"max_completion_tokens", "min_tokens", "n"}, 1)
    fields["stream"], drop = False, ["stream_options", "best_of"]
    # A thinking budget above the token limit is a 400. We drop `thinking` only then, because
    # dropping its other types would change the prompt.
    thinking = decode_or_none(_THINKING, body.raw("thinking")) if route is MESSAGES else None
    if thinking and thinking.type == "enabled":
        drop.append("thinking")
    return Patch(fields, drop)


def has_token_ids(route: Route) -> bool:
    return route in (CHAT, COMPLETIONS, GENERATE)


def prompt_as_ids(route: Route, ids: TokenIds, beside: Mapping[str, Any]) -> Json:
    if route in (COMPLETIONS, GENERATE):
        return {**beside, route.ids_field: ids}
    params = _as_dict(beside.get(_KV_PARAMS, {}))
    return {**beside, _KV_PARAMS: params | {"prompt_token_ids": ids}}


def chat_ids_in(body: RequestBody) -> msgspec.Raw:
    ids: msgspec.Raw = body.read(_KV_PARAMS, _as_dict)["prompt_token_ids"]
    return ids


def kv_fields(params: KvParams, body: RequestBody) -> dict[str, Any]:
    """Return the field that gives an engine these KV parameters."""
    if params is None:
        return {}
    # A client's parameters are gone by now. Any in the body are its prompt's token ids.
    if _KV_PARAMS in body.fields:
        params = _as_dict(params) | body.read(_KV_PARAMS, _as_dict)
    return {_KV_PARAMS: params}


def kv_params_of(reply: Event) -> msgspec.Raw | None:
    """Return the parameters in a prefiller's reply. Raises ValueError if they are no object."""
    params = next(iter(reply.parsed.transfer_params()), NULL) if reply.parsed else NULL
    if _FILLED_OBJECT.match(params):
        return params.copy()
    if params != NULL and not _OBJECT.match(params):
        raise ValueError(f"its {_KV_PARAMS} are not an object")
    return None


def reported_lease(params: msgspec.Raw) -> tuple[float, bool] | None:
    """Return the seconds for which a prefiller says that it keeps KV, and whether a decoder of its
    version refuses to read the KV after that."""
    if not (said := decode_or_none(_LEASE, params)):
        return None
    # NIXL gives the time by which a decoder renews the lease, which is two thirds of it.
    seconds = said.remote_kv_lease_duration or 1.5 * (said.remote_lease_extension or 0)
    is_checked = bool(said.remote_lease_extension and said.remote_blocks_expiry_time)
    return (seconds, is_checked) if seconds > 0 else None


def without_transfer_params(body: RequestBody) -> RequestBody:
    put = {}
    if SAMPLING in body.fields:
        body = _without_nested_params(body)
    # vLLM merges `vllm_xargs` into the same table that its connectors read.
    if _OBJECT.match(body.raw("vllm_xargs")):
        extras = RequestBody.parse(bytes(body.raw("vllm_xargs")))
        if _has_transfer_params(extras):
            put["vllm_xargs"] = msgspec.Raw(extras.changed({}, drop=_TRANSFER_FIELDS).data)
    if not put and not _has_transfer_params(body):
        return body
    return body.changed(put, drop=_TRANSFER_FIELDS)


def wants_prompt_logprobs(body: RequestBody) -> bool:
    if SAMPLING in body.fields:
        sampling = inner(body, SAMPLING)
        if any(sampling.raw(name) != NULL for name in _PROMPT_LOGPROBS):
            return True
    echoed = is_true(body, "echo") and body.raw("logprobs") not in (NULL, FALSE)
    return echoed or body.raw("prompt_logprobs") != NULL


def _without_nested_params(body: RequestBody) -> RequestBody:
    """`sampling_params.extra_args` is the very table that vLLM's connectors read."""
    sampling = inner(body, SAMPLING)
    if not _has_transfer_params(extras := inner(sampling, _EXTRA_ARGS)):
        return body
    extras = extras.changed({}, drop=_TRANSFER_FIELDS)
    return with_inner(body, SAMPLING, with_inner(sampling, _EXTRA_ARGS, extras))


def _as_dict(params: dict[str, Any] | msgspec.Raw) -> dict[str, Any]:
    return RAW_FIELDS.decode(params) if isinstance(params, msgspec.Raw) else params


def _has_transfer_params(body: RequestBody) -> bool:
    return not body.fields.keys().isdisjoint(_TRANSFER_FIELDS)
