"""The bodies of a request's two legs."""

import re
from typing import Any

import msgspec

from proxy_core.api import MESSAGES, RESPONSES
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import FALSE, NULL, RAW_FIELDS, RequestBody
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Parts

KV_PARAMS = "kv_transfer_params"
# These make an engine dial any host that they name.
_STEERING_FIELDS = (KV_PARAMS, "ec_transfer_params")
_OBJECT = re.compile(rb"\{")
_ENGINES_TOOLS = frozenset(["code_interpreter", "container", "mcp", "web_search_preview"])


class _Typed(msgspec.Struct, gc=False):
    type: str = ""


_THINKING = msgspec.json.Decoder(_Typed)
_TOOLS = msgspec.json.Decoder(list[_Typed])

KvParams = dict[str, Any] | msgspec.Raw | None


def without_steering(body: RequestBody) -> RequestBody:
    put = {}
    # vLLM merges `vllm_xargs` into the same table that its connectors read.
    if _OBJECT.match(body.raw("vllm_xargs")):
        extras = RequestBody.parse(bytes(body.raw("vllm_xargs")))
        if _steers(extras):
            put["vllm_xargs"] = msgspec.Raw(extras.changed({}, drop=_STEERING_FIELDS).data)
    if not put and not _steers(body):
        return body
    return body.changed(put, drop=_STEERING_FIELDS)


def wants_prompt_logprobs(body: RequestBody) -> bool:
    """Only the engine that computes a prompt has those."""
    echoed = is_true(body, "echo") and body.raw("logprobs") not in (NULL, FALSE)
    return echoed or body.raw("prompt_logprobs") != NULL


def has_builtin_tools(path: str, body: RequestBody) -> bool:
    """An engine that runs a tool itself reuses the request's KV parameters for every turn."""
    try:
        tools = _TOOLS.decode(body.raw("tools")) if path == RESPONSES else []
    except (ValueError, RecursionError):
        return False
    return any(tool.type in _ENGINES_TOOLS for tool in tools)


def prefill_body(exchange: Exchange, params: KvParams, salt: str = "") -> Parts:
    """The same prompt, asking for exactly one token and no stream."""
    put: dict[str, Any]
    # An immediate end of text would lose the KV. Responses has no `min_tokens` to prevent that.
    if exchange.path == RESPONSES:
        put = {"max_output_tokens": 1, "ignore_eos": True, "store": False, "background": False}
    else:
        put = {"max_tokens": 1, "min_tokens": 1}
    for name in ("max_completion_tokens", "n"):
        if name in exchange.body.fields:
            put[name] = 1
    put |= {"stream": False, **_joining_fields(exchange, params, salt)}
    drop = ["stream_options", "best_of"]
    # A budget above the limit is a 400. Unlike the other kinds of thinking, it shapes no prompt.
    if exchange.path == MESSAGES and _has_thinking_budget(exchange.body):
        drop.append("thinking")
    return exchange.body.edited(put, drop)


def decode_body(exchange: Exchange, params: KvParams, with_token_ids: bool, salt: str) -> Parts:
    put = _joining_fields(exchange, params, salt)
    if with_token_ids:
        put["return_token_ids"] = True
    return exchange.body.edited(put) if put else exchange.body.whole()


def _joining_fields(exchange: Exchange, params: KvParams, salt: str) -> dict[str, Any]:
    # A client's are gone by now. These are a resumed chat's own, which both legs need.
    if params is not None and KV_PARAMS in exchange.body.fields:
        theirs = RAW_FIELDS.decode(params) if isinstance(params, msgspec.Raw) else params
        params = theirs | RAW_FIELDS.decode(exchange.body.raw(KV_PARAMS))
    fields: dict[str, Any] = {} if params is None else {KV_PARAMS: params}
    if exchange.path == RESPONSES:
        # That route ignores X-Request-Id.
        fields["request_id"] = f"resp_{exchange.id.decode()}"
    if salt:
        fields["cache_salt"] = salt
    return fields


def _has_thinking_budget(body: RequestBody) -> bool:
    try:
        return _THINKING.decode(body.raw("thinking")).type == "enabled"
    except (ValueError, RecursionError):
        return False


def _steers(body: RequestBody) -> bool:
    return any(name in body.fields for name in _STEERING_FIELDS)
