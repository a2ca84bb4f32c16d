"""The kinds of stream that are measured: what a client sends, and what the engine answers."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.relay import events
from benchmarks.relay.events import ARGUMENTS, CONTENT, NAME, REASONING, SILENT, Asked, Plan, Steps

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
KEY = "bench"

_WORDS = "The quick brown fox jumps over the lazy dog, and then says why. "
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "Weather", "parameters": _PARAMETERS}
_NO_KV_PARAMS = b',"kv_transfer_params":null'


@dataclass(frozen=True, eq=False)
class Shape:
    """One kind of stream. The prompt opens with its name, which tells the engine what to write."""

    name: str
    title: str
    path: str
    write: Callable[[Asked], Steps]
    # These bytes are in each event that shows the client something, and in no other event.
    mark: bytes
    # How many events have the mark, in a reply of the given number of tokens.
    marks: Callable[[int], int] = lambda tokens: tokens
    fields: dict[str, object] = field(default_factory=dict)

    def request(self, prompt_bytes: int, tokens: int) -> bytes:
        prompt = (f"<{self.name}> " + _WORDS * (prompt_bytes // len(_WORDS) + 1))[:prompt_bytes]
        fields: dict[str, object]
        if self.path == COMPLETIONS:
            fields = {"max_tokens": tokens, "prompt": prompt}
        elif self.path == RESPONSES:
            fields = {"max_output_tokens": tokens, "input": prompt}
        else:
            fields = {"max_tokens": tokens, "messages": [{"role": "user", "content": prompt}]}
        body = json.dumps({"model": "bench", "stream": True, **self.fields, **fields}).encode()
        head = f"POST {self.path} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        head += f"authorization: Bearer {KEY}\r\n"
        return head.encode() + b"content-length: %d\r\n\r\n" % len(body) + body


def _text(tokens: int) -> list[bytes]:
    return [CONTENT] * tokens


def _reasoning(tokens: int) -> list[bytes]:
    """Four fifths is reasoning. The marks that open and close it show nothing."""
    thought = [SILENT, *[REASONING] * (tokens * 4 // 5), SILENT]
    return thought + [CONTENT] * (tokens - len(thought))


def _tool_call(tokens: int) -> list[bytes]:
    """A fifth is text, and the rest is one call. The call's own syntax shows nothing."""
    start = [*[CONTENT] * (tokens // 5), *[SILENT] * 9, NAME, *[SILENT] * 3]
    return start + [ARGUMENTS] * (tokens - len(start) - 3) + [SILENT] * 3


def _completions(name: str, title: str, write: Callable[[Asked], Steps]) -> Shape:
    return Shape(name, title, COMPLETIONS, write, b'"text":"')


def _chat(name: str, title: str, plan: Plan, tail: bytes = b"", **fields: object) -> Shape:
    def marks(tokens: int) -> int:
        return 1 + tokens - plan(tokens).count(SILENT)  # the first event only names the role

    write = functools.partial(events.chat, plan=plan, tail=tail)
    return Shape(name, title, CHAT, write, b'"delta":{"', marks, fields)


# The benchmarks other than CPU per token use this one, since its tokens carry their time.
TIMED = _completions("timed", "Completions", functools.partial(events.completions, timed=True))
SHAPES = {
    shape.name: shape
    for shape in (
        _completions("completions", "vLLM 0.32, completions", events.completions),
        _chat("chat", "vLLM 0.32, chat", _text),
        _chat(
            "tools", "Chat with tools", _tool_call, tools=[{"type": "function", "function": _TOOL}]
        ),
        _chat(
            "usage",
            "Chat with `continuous_usage_stats`",
            _text,
            stream_options={"include_usage": True, "continuous_usage_stats": True},
        ),
        _completions(
            "old",
            "vLLM 0.11 to 0.18, completions",
            functools.partial(events.completions, tail=b',"usage":null', fingerprint=b""),
        ),
        _chat("reasoning", "Chat with reasoning", _reasoning),
        _chat("new", "vLLM 0.33 and later, chat", _text, _NO_KV_PARAMS),
        _completions(
            "new-completions",
            "vLLM 0.35, completions",
            functools.partial(
                events.completions, more=b',"weight_versions":null', tail=_NO_KV_PARAMS
            ),
        ),
        Shape("messages", "`/v1/messages`", MESSAGES, events.messages, b'"text_delta"'),
        Shape("responses", "`/v1/responses`", RESPONSES, events.responses, b'"delta":"'),
    )
}
