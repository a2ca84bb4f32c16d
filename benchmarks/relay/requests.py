"""Requests as OpenAI's Python SDK sends them, and the check of their replies."""

import functools
import random

import msgspec

from benchmarks.relay import prompts
from benchmarks.relay.events import reply_ids
from benchmarks.relay.prompts import Conversation, Json
from benchmarks.relay.replies import VECTOR
from benchmarks.relay.shapes import EMBEDDINGS, LAST_EVENTS, SHAPES, TIMED, Shape, Tag

KEY = "bench"
HEADERS = {
    "Accept-Encoding": "gzip, deflate",
    "authorization": f"Bearer {KEY}",
    "accept": "application/json",
    "content-type": "application/json",
    "user-agent": "OpenAI/Python 3.77.0",
    "x-stainless-lang": "python",
    "x-stainless-package-version": "3.77.0",
    "x-stainless-os": "Linux",
    "x-stainless-arch": "x64",
    "x-stainless-runtime": "CPython",
    "x-stainless-runtime-version": "3.11.7",
    "x-stainless-async": "false",
    "x-stainless-retry-count": "0",
    "x-stainless-read-timeout": "600",
}
_HEAD = "".join(
    f"{name}: {value}\r\n"
    for name, value in ({"Host": "127.0.0.1", "Connection": "keep-alive"} | HEADERS).items()
)
_INPUT_BYTES = 4_000


class _Function(msgspec.Struct):
    arguments: str = ""


class _Call(msgspec.Struct):
    function: _Function


class _Delta(msgspec.Struct):
    text: str = ""
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] = []

    def __str__(self) -> str:
        arguments = "".join(call.function.arguments for call in self.tool_calls)
        reasoning = self.reasoning or self.reasoning_content or ""
        return self.text + reasoning + (self.content or "") + arguments


class _Choice(msgspec.Struct):
    index: int
    text: str = ""
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _Embedding(msgspec.Struct):
    embedding: bytes


class _Payload(msgspec.Struct):
    """An event or a whole reply, of any route."""

    choices: list[_Choice] = []
    delta: _Delta | str = ""
    data: list[_Embedding] = []
    sglext: object = None


_PAYLOAD = msgspec.json.Decoder(_Payload)
_EXPECTED_EMBEDDING = msgspec.json.decode(b'{"embedding":"%b"}' % VECTOR, type=_Embedding)


class Request:
    """One request, which can be sent to several programs. Only embeddings have no tag."""

    def __init__(self, fields: Json, tag: Tag | None) -> None:
        self.path = tag.shape.path if tag else EMBEDDINGS
        self.body = msgspec.json.encode(fields)
        self._fields, self._tag = fields, tag

    @functools.cached_property
    def http1(self) -> bytes:
        head = f"POST {self.path} HTTP/1.1\r\n{_HEAD}Content-Length: {len(self.body)}\r\n\r\n"
        return head.encode() + self.body

    def is_answered_by(self, reply: bytes) -> bool:
        """Say whether the reply has just what the engine generated for this request, and ends."""
        if not self._tag:
            return _PAYLOAD.decode(reply).data == [_EXPECTED_EMBEDDING] * len(self._fields["input"])
        payloads = [reply]
        if self._fields["stream"]:
            events = reply.split(b"\n\n")[:-1]
            if not (events and (events[-1] + b"\n").startswith(LAST_EVENTS)):
                return False
            payloads = [event.partition(b"data: ")[2] for event in events]
        parsed = [_PAYLOAD.decode(data) for data in payloads if data not in (b"", b"[DONE]")]
        if any(payload.sglext for payload in parsed):  # no client here asks for it
            return False
        if not (choices := [choice for payload in parsed for choice in payload.choices]):
            return "".join(str(payload.delta) for payload in parsed) == self._tag.text()
        return all(
            self._is_whole([choice for choice in choices if choice.index == index], self._tag)
            for index in range(self._fields.get("n", 1))
        )

    def _is_whole(self, pieces: list[_Choice], tag: Tag) -> bool:
        text = "".join(str(piece.delta or piece.message or piece.text) for piece in pieces)
        ids = [one for piece in pieces for one in piece.token_ids or ()]
        wanted = reply_ids(tag.seed, tag.tokens) if self._fields.get("return_token_ids") else []
        endings = sum(piece.finish_reason is not None for piece in pieces)
        return (text, ids, endings) == (tag.text(), wanted, 1)


class User:
    """Makes one client's requests. Each has a new prompt of about `size` bytes."""

    def __init__(self, shape: Shape, size: int, rng: random.Random, **fields: object) -> None:
        self._shape, self._size, self._rng, self._fields = shape, size, rng, fields

    def ask(self, tokens: int) -> Request:
        tag = Tag(self._shape, self._rng.getrandbits(16), tokens)
        prompt = prompts.text(self._size, self._rng) + str(tag)
        return Request(self._shape.body(prompt, tokens) | self._fields, tag)


class Agent:
    """Makes the turns of one conversation, each of which repeats all the turns before it."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self._conversation, self._rng = Conversation(size, rng), rng

    def ask(self, tokens: int) -> Request:
        tag, history = Tag(SHAPES["tools"], self._rng.getrandbits(16), tokens), self._conversation
        history.add_turn(ending=str(tag))
        fields = tag.shape.body("", tokens) | {"messages": history.messages, "tools": history.tools}
        return Request(fields | {"stream_options": {"include_usage": True}}, tag)


class Indexer:
    """Makes requests for embeddings, with as many 4 KB inputs as fit in `size` bytes."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self._inputs, self._rng = size // _INPUT_BYTES, rng

    def ask(self, tokens: int) -> Request:
        inputs = [prompts.text(_INPUT_BYTES, self._rng) for _ in range(self._inputs)]
        return Request({"model": "bench", "input": inputs, "encoding_format": "base64"}, None)


@functools.cache
def request_bytes(prompt_bytes: int, tokens: int, shape: Shape = TIMED) -> bytes:
    return User(shape, prompt_bytes, random.Random(0)).ask(tokens).http1
