"""The fields and headers that steer a request. Each route takes only some of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from engine_sim.api.fields import Refusal, Route, schema_error
from engine_sim.api.shapes import Json
from engine_sim.config import Config
from engine_sim.sglang.errors import GENERATE

_EVERYWHERE = (
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
    *("routed_dp_rank", "disagg_prefill_dp_rank", "cache_salt"),
)
_OWN = ("rid", "priority", "lora_path")
# Responses has a `priority` in its schema, but never gives it to the scheduler.
_TAKEN = {Route.COMPLETIONS.value: _OWN, Route.CHAT.value: _OWN, GENERATE: _OWN}
_OBEY_OVERRIDES = (Route.CHAT.value, Route.MESSAGES.value, GENERATE)
_OVERRIDES = {
    "rid": str,
    "bootstrap_host": str,
    "bootstrap_port": int,
    "bootstrap_room": int,
    "routed_dp_rank": int,
    "disagg_prefill_dp_rank": int,
    "priority": int,
}


@dataclass
class Steering:
    """What the engine has taken from a request. None means that it has taken nothing."""

    rid: str | list[str] | None = None
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int] | None = None
    routed_dp_rank: int | None = None
    disagg_prefill_dp_rank: int | None = None
    priority: int | None = None
    cache_salt: str | list[str] | None = None
    lora_path: str | None = None


def read_steering(path: str, body: Json, headers: Mapping[str, str], config: Config) -> Steering:
    taken = {name: body.get(name) for name in (*_EVERYWHERE, *_TAKEN.get(path, ()))}
    if path == Route.RESPONSES.value:
        taken["rid"] = body.get("request_id")
    if path != GENERATE:
        taken |= _from_header(headers, "x-data-parallel-rank", "routed_dp_rank", int)
        model = str(body.get("model"))
        if model != config.model and (adapter := model.partition(":")[2]):
            taken["lora_path"] = adapter
    if config.header_overrides and path in _OBEY_OVERRIDES:
        for name, kind in _OVERRIDES.items():
            taken |= _from_header(headers, f"x-override-{name.replace('_', '-')}", name, kind)
    try:
        return msgspec.convert(taken, Steering, strict=False)
    except msgspec.ValidationError as error:
        raise schema_error("body", str(error)) from None


def _from_header(headers: Mapping[str, str], header: str, name: str, kind: Any) -> Json:
    try:
        return {name: kind(headers[header])} if header in headers else {}
    except ValueError:
        raise Refusal(f"invalid {header} header {headers[header]!r}", kind="400") from None
