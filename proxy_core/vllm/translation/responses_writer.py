"""Writing a chat's stream as the events of /v1/responses. No I/O."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from proxy_core.api.events import Usage
from proxy_core.api.notes import Kind
from proxy_core.family.requests import Json
from proxy_core.http.decoding import ANY_JSON, decode_or_none
from proxy_core.http.events import as_named_event
from proxy_core.vllm.translation.custom_input import CustomInput
from proxy_core.vllm.translation.writer import RunWriter, encode

_FUNCTION, _CUSTOM, _SEARCH = "function_call", "custom_tool_call", "tool_search_call"
# For each type of item: the start of its id, and the name of its text in events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    _FUNCTION: ("fc", "function_call_arguments"),
    _CUSTOM: ("ctc", "custom_tool_call_input"),
    _SEARCH: ("tsc", ""),
}
# In the pattern, these are about its one token, or name an engine's host.
_NOT_OURS = (
    *("incomplete_details", "usage", "input_messages", "output_messages"),
    *("kv_transfer_params", "ec_transfer_params"),
)
_TEXT, _NUMBER = msgspec.Raw(b"%b"), msgspec.Raw(b"%d")
_ARGUMENTS = Kind.ARGUMENTS


class ToolName(NamedTuple):
    """How a client knows a tool, which the model knows by one flat name."""

    item_type: str
    name: str
    namespace: str | None = None


class ResponsesWriter(RunWriter):
    """Each run is an output item. Its closing events repeat its text, and so does the last one."""

    _type = _id = ""  # of the open item
    _call_id: object = None
    _tool = ToolName("", "")
    _custom: CustomInput | None = None
    _is_unusual_call = False  # its arguments do not stream as they are
    _delta = b""  # an event of the open item, with places for its text and its number

    def __init__(
        self,
        pattern: Mapping[str, msgspec.Raw],
        tools: Mapping[str, ToolName],
        token_limit: float | None,
        says_incomplete: bool,
    ) -> None:
        """`pattern` is the reply to the same request with a limit of one token."""
        super().__init__()
        self._tools, self._says_incomplete = tools, says_incomplete
        self._first_usage = decode_or_none(ANY_JSON, pattern.get("usage", b"")) or {}
        # Copies, since the pattern's bytes have the whole prompt in them.
        self._response: Json = {
            name: None if name in _NOT_OURS else value.copy()
            for name, value in pattern.items()
            if name != "metrics"
        }
        self._response |= {"max_output_tokens": token_limit, "output": [], "status": "in_progress"}
        self._items: list[Json] = []
        self._text = bytearray()  # of the open item, as it stands between a JSON string's quotes

    def _begin(self, identity: dict[str, Any]) -> bytes:
        response = {"response": self._response}
        return self._event("created", response) + self._event("in_progress", response)

    def _open(self, kind: Kind, call_id: object, name: str) -> bytes:
        self._tool = self._tools.get(name) or ToolName(_FUNCTION, name)
        types = {Kind.REASONING: "reasoning", Kind.CONTENT: "message"}
        self._type, self._text = types.get(kind, self._tool.item_type), bytearray()
        self._id = f"{_ITEMS[self._type][0]}_{secrets.token_hex(8)}"
        self._call_id = call_id or f"call_{secrets.token_hex(8)}"
        self._custom = CustomInput() if self._type == _CUSTOM else None
        self._is_unusual_call = self._type in (_CUSTOM, _SEARCH)
        fields = self._place() | {"delta": _TEXT} | self._logprobs()
        self._delta = _named(f"{_ITEMS[self._type][1]}.delta", fields, _NUMBER)
        written = self._item_event("added", self._item("", "in_progress"))
        if kind is Kind.ARGUMENTS:
            return written
        part = self._part("") | self._logprobs()
        return written + self._event("content_part.added", self._place() | {"part": part})

    def _grow(self, text: str) -> bytes:
        if self._is_unusual_call:
            text = self._custom.add(text) if self._custom else ""
            if not text:
                return b""
        encoded, number = encode(text), self.events_written
        self._text += encoded[1:-1]
        self.events_written = number + 1
        return self._delta % (encoded, number)

    def _close(self, is_last: bool) -> bytes:
        text: object = msgspec.Raw(b'"%b"' % bytes(self._text))
        done, written = f"{_ITEMS[self._type][1]}.done", b""
        if self._custom:
            rest, text = self._custom.finish(self._arguments.decode())
            if rest:
                written = self._delta % (encode(rest), self.events_written)
                self.events_written += 1
            written += self._event(done, self._place() | {"input": text})
        elif self._type == _FUNCTION:
            written = self._event(
                done, self._place() | {"arguments": text, "name": self._tool.name}
            )
        elif self._type == _SEARCH:
            arguments = self._arguments.decode()
            text = decode_or_none(ANY_JSON, arguments) if self._has_whole_call else arguments
        else:
            written = self._event(done, self._place() | {"text": text} | self._logprobs())
            written += self._event("content_part.done", self._place() | {"part": self._part(text)})
        is_cut = is_last and self._finish_reason == "length" and self._says_incomplete
        item = self._item(text, "incomplete" if is_cut else "completed")
        written += self._item_event("done", item)
        self._items.append(item)
        return written

    def _end(self) -> bytes:
        response = self._response | {"output": self._items, "usage": self._counts()}
        is_cut = self._finish_reason == "length"
        response["status"] = "incomplete" if is_cut else "completed"
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        name = "incomplete" if is_cut and self._says_incomplete else "completed"
        return self._event(name, {"response": response})

    def _text_waits_for_call(self) -> bool:
        return bool(self._held_text) or not self._has_whole_call

    def _counts(self) -> Usage:
        """Only the engine that computed the prompt knows how much of it was cached."""
        first, usage = self._first_usage, self._usage
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        details = first["output_tokens_details"] | {"reasoning_tokens": reasoning}
        counts = {"output_tokens": usage["completion_tokens"], "output_tokens_details": details}
        return {**first, **counts, "total_tokens": usage["total_tokens"]}

    def _item(self, text: object, status: str) -> Json:
        item: Json = {"id": self._id, "type": self._type, "status": status}
        parts = [] if status == "in_progress" else [self._part(text)]
        if self._type == "reasoning":
            return item | {"summary": [], "content": parts or None, "encrypted_content": None}
        if self._type == "message":
            return item | {"content": parts, "role": "assistant", "phase": None}
        item["call_id"] = self._call_id
        if self._type == _SEARCH:
            arguments = {} if text == "" else text
            return item | {"arguments": arguments, "execution": "client", "created_by": None}
        item |= {"name": self._tool.name, "namespace": self._tool.namespace}
        item |= {"async": None, "caller": None}
        if self._type == _FUNCTION:
            return item | {"arguments": text}
        del item["status"]
        return item | {"input": text}

    def _part(self, text: object) -> Json:
        if self._type == "reasoning":
            return {"text": text, "type": "reasoning_text"}
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}

    def _logprobs(self) -> Json:
        return {"logprobs": []} if self._type == "message" else {}

    def _place(self) -> Json:
        place = {"item_id": self._id, "output_index": len(self._items)}
        return place if self._kind is _ARGUMENTS else place | {"content_index": 0}

    def _item_event(self, what: str, item: Json) -> bytes:
        return self._event(f"output_item.{what}", {"item": item, "output_index": len(self._items)})

    def _event(self, name: str, fields: Json) -> bytes:
        self.events_written += 1
        return _named(name, fields, self.events_written - 1)


def _named(name: str, fields: Json, number: object) -> bytes:
    return as_named_event(fields | {"sequence_number": number, "type": f"response.{name}"})
