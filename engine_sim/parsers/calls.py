"""Finding tool calls of the form `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

import json
import re
import uuid

from engine_sim.parsers.delta import CallPiece
from engine_sim.parsers.marks import split_at

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_NAME = re.compile(r'"name": "([^"]*)"')


class Calls:
    """Separates calls from content. It never looks at the prompt, so it starts outside a call.

    With `buffers`, a call is shown only at its closing mark. Text that follows a call is dropped,
    unless `shows_later_text`.
    """

    def __init__(self, buffers: bool, shows_later_text: bool) -> None:
        self._buffers = buffers
        self._shows_later_text = shows_later_text
        self._text = ""
        self._is_inside = False
        self._index = -1
        self._arguments_shown: int | None = None  # None until the call's name has been shown

    @property
    def open_call(self) -> str:
        return _OPEN + self._text if self._is_inside else ""

    def split(self, text: str, finished: bool) -> tuple[str, list[CallPiece]]:
        self._text += text
        content, pieces = "", list[CallPiece]()
        while True:
            if not self._is_inside:
                before, self._is_inside, self._text = split_at(self._text, _OPEN, finished)
                content += before if self._index < 0 or self._shows_later_text else ""
                if not self._is_inside:
                    return content, pieces
                self._index, self._arguments_shown = self._index + 1, None
            call, is_closed, rest = split_at(self._text, _CLOSE, finished)
            if is_closed or not self._buffers:
                pieces += self._new_pieces(call)
            if not is_closed:
                return content, pieces
            self._is_inside, self._text = False, rest

    def _new_pieces(self, call: str) -> list[CallPiece]:
        if not (name := _NAME.search(call)):
            return []
        pieces, arguments = [], _arguments(call)
        if self._arguments_shown is None:
            call_id = f"chatcmpl-tool-{uuid.uuid4().hex[:16]}"
            if self._buffers:
                return [CallPiece(self._index, call_id, name[1], arguments)]
            pieces.append(CallPiece(self._index, call_id, name[1]))
        if new := arguments[self._arguments_shown :]:
            pieces.append(CallPiece(self._index, arguments=new))
        self._arguments_shown = len(arguments)
        return pieces


def _arguments(call: str) -> str:
    text = call.partition('"arguments": ')[2]
    try:
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    except (ValueError, RecursionError):
        return text
