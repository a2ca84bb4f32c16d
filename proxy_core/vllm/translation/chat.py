"""The chat that stands for a request on another route. No I/O."""

from collections.abc import Collection, Mapping
from typing import TypeVar

import msgspec
import stringzilla

from proxy_core.family.requests import Json
from proxy_core.family.translation import Untranslatable
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import decode

T = TypeVar("T")

_LONGEST_NAME = 64
_EVERY_CHAT: Json = {
    # The token ids take the place of this.
    "messages": msgspec.Raw(b'[{"role":"user","content":"-"}]'),
    "stream": msgspec.Raw(b"true"),
    "stream_options": msgspec.Raw(b'{"include_usage":true}'),
}


def plain_fields(body: RequestBody, names: Mapping[str, str], others: Collection[str]) -> Json:
    """Copy the fields in `names` under their names in a chat. Only `others` may be left over."""
    given = {name: value for name, value in body.fields.items() if value != NULL}
    if unknown := [name for name in given if name not in names and name not in others]:
        raise Untranslatable(f"it sets `{min(unknown)[:_LONGEST_NAME]}`")
    return _EVERY_CHAT | {names[name]: value for name, value in given.items() if name in names}


def read(decoder: msgspec.json.Decoder[T], value: msgspec.Raw, name: str) -> T:
    try:
        return decode(decoder, value)
    except ValueError:
        raise Untranslatable(f"we cannot read its `{name}`") from None


def function_tool(name: str, parameters: object, strict: object, is_deferred: object) -> Json:
    """Parsers and grammars need no description, which is most of a tool."""
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function | {"defer_loading": is_deferred}}


def forcing(name: str | None, turns: msgspec.Raw, sign_of_call: bytes) -> object:
    """Return the `tool_choice` that forces a call, to this tool or else to any."""
    # Kimi numbers a forced call after those of the conversation, which the chat lacks.
    if stringzilla.contains(memoryview(turns), sign_of_call):
        raise Untranslatable("it forces a tool call after earlier ones")
    return {"type": "function", "function": {"name": name}} if name else "required"


def schema_format(name: object, schema: object) -> Json:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
