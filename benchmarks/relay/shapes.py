"""The kinds of stream that are measured: what a client sends, and what the engine answers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.relay import events, prompts
from benchmarks.relay.events import ARGUMENTS, CONTENT, NAME, REASONING, SILENT, Asked, Plan, Steps
from benchmarks.relay.prompts import Json

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES, EMBEDDINGS = "/v1/messages", "/v1/responses", "/v1/embeddings"
RENDER = "/v1/messages/render"
LAST_EVENTS = (b"data: [DONE]\n", b"event: message_stop\n", b"event: response.completed\n")

_NO_KV_PARAMS = b',"kv_transfer_params":null'
_TOKENS_BEFORE_CUT = 4
_TAG_ID = 151_000


def only_text(tokens: int) -> list[bytes]:
    return [CONTENT] * tokens


def _reasoning(tokens: int) -> list[bytes]:
    """Four fifths is reasoning. The delimiters that open and close it show nothing."""
    thought = [SILENT, *[REASONING] * (tokens * 4 // 5), SILENT]
    return thought + [CONTENT] * (tokens - len(thought))


def _tool_call(tokens: int) -> list[bytes]:
    """A fifth is text, and the rest is one call. The call's own syntax shows nothing."""
    start = [*[CONTENT] * (tokens // 5), *[SILENT] * 9, NAME, *[SILENT] * 3]
    return start + [ARGUMENTS] * (tokens - len(start) - 3) + [SILENT] * 3


@dataclass(frozen=True, eq=False)
class Shape:
    """One kind of stream."""

    name: str
    title: str
    path: str
    write: Callable[[Asked], Steps]
    plan: Plan = only_text
    fields: Json = field(default_factory=dict)

    def body(self, prompt: str, tokens: int) -> Json:
        if self.path == COMPLETIONS:
            own: Json = {"prompt": prompt, "max_tokens": tokens}
        elif self.path == RESPONSES:
            own = {"input": prompt, "max_output_tokens": tokens}
        else:
            own = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        return {"model": "bench", "stream": True, **own, "temperature": 0.7, **self.fields}


class Tag(NamedTuple):
    """The end of a prompt, which tells the engine what to write."""

    shape: Shape
    seed: int
    tokens: int

    def __str__(self) -> str:
        return f" <bench {self.shape.name} {self.seed} {self.tokens}>"

    @staticmethod
    def last_in(body: bytes) -> "Tag | None":
        if (start := body.rfind(b"<bench ")) < 0:
            return None
        _, name, seed, tokens = body[start : body.index(b">", start)].decode().split()
        return Tag(_BY_NAME[name], int(seed), int(tokens))

    def as_ids(self) -> bytes:
        """Return the start of a list of token ids that carries the tag."""
        return b"[%d,%d,%d,%d," % (_TAG_ID, list(_BY_NAME).index(self.shape.name), *self[1:])

    @staticmethod
    def of_ids(ids: bytes) -> "Tag | None":
        if not ids.startswith(b"[%d," % _TAG_ID):
            return None
        number, seed, tokens = map(int, ids[:100].split(b",")[1:4])
        return Tag(list(_BY_NAME.values())[number], seed, tokens)

    def text(self) -> str:
        """Return all that the reply shows: its reasoning, its content and a call's arguments."""
        tokens = zip(
            events.reply_ids(self.seed, self.tokens), self.shape.plan(self.tokens), strict=True
        )
        return "".join(events.text_of(one) for one, delta in tokens if delta not in (SILENT, NAME))


def _completions(name: str, title: str, **style: Any) -> Shape:
    return Shape(name, title, COMPLETIONS, functools.partial(events.completions, **style))


def _chat(name: str, title: str, plan: Plan, tail: bytes = b"", **fields: object) -> Shape:
    write = functools.partial(events.chat, plan=plan, tail=tail)
    return Shape(name, title, CHAT, write, plan, fields)


SHAPES = {
    shape.name: shape
    for shape in (
        _completions("completions", "vLLM 0.32, completions"),
        _chat("chat", "vLLM 0.32, chat", only_text),
        _chat("tools", "Chat with tools", _tool_call, tools=[prompts.tool(0)]),
        _chat(
            "usage",
            "Chat with `continuous_usage_stats`",
            only_text,
            stream_options={"include_usage": True, "continuous_usage_stats": True},
        ),
        _completions(
            "old", "vLLM 0.11 to 0.18, completions", tail=b',"usage":null', fingerprint=b""
        ),
        _chat("reasoning", "Chat with reasoning", _reasoning),
        _chat("new", "vLLM 0.33 and later, chat", only_text, _NO_KV_PARAMS),
        _completions(
            "new-completions",
            "vLLM 0.35, completions",
            more=b',"weight_versions":null',
            tail=_NO_KV_PARAMS,
        ),
        Shape("messages", "`/v1/messages`", MESSAGES, events.messages),
        Shape("responses", "`/v1/responses`", RESPONSES, events.responses),
    )
}
# The text of its tokens is the time at which the engine wrote them.
TIMED = Shape("timed", "Timed", COMPLETIONS, functools.partial(events.completions, timed=True))
EVICTED = Shape(
    "resumed",
    "A resumed stream",
    CHAT,
    functools.partial(events.evicted_chat, plan=only_text, after=_TOKENS_BEFORE_CUT),
)
CHOICES = Shape(
    "choices",
    "Four choices",
    CHAT,
    functools.partial(events.chat_with_choices, plan=only_text),
    fields={"n": 4},
)
WITH_IDS = _chat("ids", "A client that asks for token ids", only_text, return_token_ids=True)
_BY_NAME = {shape.name: shape for shape in (*SHAPES.values(), TIMED, EVICTED, CHOICES, WITH_IDS)}
