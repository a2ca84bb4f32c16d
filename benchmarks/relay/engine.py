"""An engine that costs next to nothing, so that the proxy is what gets measured.

It writes as vLLM's server does: a stream's head at once, and then one token for each step. The tag
that ends a prompt says what to write. To keep the runs short, a prefill takes no time, and a reply
that is not streamed takes one step.
"""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import cast

import httptools
import msgspec
import uvloop

from benchmarks.relay import events, replies, shapes
from benchmarks.relay.events import Asked, Steps, new_id, text_of
from proxy_core.server.process import raise_open_file_limit

_BYTES_PER_TOKEN = 4
_HEAD = b"HTTP/1.1 %b\r\ndate: Fri, 25 Dec 2026 04:31:49 GMT\r\nserver: uvicorn\r\n%b\r\n"
_STREAM_HEAD = _HEAD % (
    b"200 OK",
    b"content-type: text/event-stream; charset=utf-8\r\nvary: Origin\r\n"
    b"transfer-encoding: chunked\r\n",
)
_NONE = msgspec.Raw(b"")

# What each open request has yet to write, step by step.
_running: dict["_Connection", Iterator[bytes]] = {}
_tokens_by_port = Counter[int]()


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _KvParams(msgspec.Struct):
    do_remote_decode: bool = False
    prompt_token_ids: msgspec.Raw = _NONE


class _Request(msgspec.Struct):
    prompt: msgspec.Raw = _NONE
    messages: msgspec.Raw = _NONE
    input: msgspec.Raw = _NONE
    tools: msgspec.Raw = _NONE
    tokens: list[int] = []
    max_tokens: int = 16
    max_output_tokens: int | None = None
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    enable_response_messages: bool = False
    kv_transfer_params: _KvParams | None = None

    def given_ids(self) -> bytes:
        if bytes(memoryview(self.prompt)[:1]) == b"[":
            return bytes(self.prompt)
        return bytes(self.kv_transfer_params.prompt_token_ids) if self.kv_transfer_params else b""

    def asked(self, request_id: bytes, tag: shapes.Tag | None) -> Asked:
        tokens = self.max_output_tokens or self.max_tokens
        options = self.stream_options or _StreamOptions()
        # A resumed request asks only for what is left of the reply.
        done = tag.tokens - tokens if tag and self.stream else 0
        given_ids = self.given_ids()
        size = sum(map(len, (self.prompt, self.messages, self.input, self.tools)))
        return Asked(
            request_id=request_id,
            seed=tag.seed + done if tag else 0,
            prompt_tokens=1 + (given_ids.count(b",") if given_ids else size // _BYTES_PER_TOKEN),
            given_ids=given_ids,
            tokens=tokens,
            ids=self.return_token_ids or self.enable_response_messages,
            usage=options.include_usage,
            continuous_usage=options.continuous_usage_stats,
            choices=self.n,
            is_resumed=done > 0,
        )


_REQUEST = msgspec.json.Decoder(_Request)
_INPUTS = msgspec.json.Decoder(list[msgspec.Raw])


def _whole(body: bytes, kind: bytes = b"application/json", status: bytes = b"200 OK") -> bytes:
    headers = b"content-length: %d\r\ncontent-type: %b\r\nvary: Origin\r\n" % (len(body), kind)
    return _HEAD % (status, headers) + body


def _chunked(steps: Steps) -> Iterator[bytes]:
    for step in steps:
        data = b"".join([b"%x\r\n%b\r\n" % (len(event), event) for event in step])
        is_last = bool(step) and step[-1].startswith(shapes.LAST_EVENTS)
        yield data + b"0\r\n\r\n" if is_last else data


class _Connection(asyncio.Protocol):
    """One connection to one of the engine's ports."""

    # Ids given in place of a completion's prompt have no tag. The prefill just before had one.
    _last_tag: shapes.Tag | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._port = transport.get_extra_info("sockname")[1]
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        _running.pop(self, None)

    def on_message_begin(self) -> None:
        self._url, self._request_id, self._pieces = b"", new_id(), list[bytes]()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-request-id":
            self._request_id = value

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        _running.pop(self, None)
        path, body, self._pieces = self._url.decode(), b"".join(self._pieces), []
        if path in (shapes.COMPLETIONS, shapes.CHAT, shapes.MESSAGES, shapes.RESPONSES):
            self._generate(path, body)
        else:
            self._transport.write(self._other_route(path, body))

    def step(self) -> None:
        data = next(_running[self], None)
        if data is None or self._transport.is_closing():
            del _running[self]
        else:
            _tokens_by_port[self._port] += 1
            self._transport.write(data)

    def _generate(self, path: str, body: bytes) -> None:
        request, tag = _REQUEST.decode(body), shapes.Tag.last_in(body)
        if tag:
            _Connection._last_tag = tag
        elif request.stream:
            tag = shapes.Tag.of_ids(request.given_ids()) or self._last_tag
        asked = request.asked(self._request_id, tag)
        if request.stream and tag:
            self._transport.write(_STREAM_HEAD)
            # A front door has turned the request into a chat, if it is on another route now.
            is_own = path == tag.shape.path
            steps = tag.shape.write(asked) if is_own else events.chat(asked, tag.shape.plan)
            _running[self] = _chunked(steps)
            # The wait for a step would hide the time that a proxy adds to the first token.
            if tag.shape is shapes.TIMED or asked.tokens == 1:
                self.step()
            return
        keeps_kv = bool(request.kv_transfer_params and request.kv_transfer_params.do_remote_decode)
        prompt = replies.prompt_of(asked, tag, request.input) if path == shapes.RESPONSES else b""
        reply = _whole(replies.generated(path, asked, keeps_kv, prompt))
        if keeps_kv:
            self._transport.write(reply)
        else:
            _running[self] = iter([reply])

    def _other_route(self, path: str, body: bytes) -> bytes:
        match path:
            case "/health":
                return _whole(b"")
            case "/version":
                return _whole(replies.VERSION)
            case "/v1/models":
                return _whole(replies.MODELS)
            case "/metrics":
                running = sum(other._port == self._port for other in _running)
                return _whole(replies.metrics(running, _tokens_by_port[self._port]), b"text/plain")
            case "/detokenize":
                text = "".join(map(text_of, _REQUEST.decode(body).tokens))
                return _whole(msgspec.json.encode({"prompt": text}))
            case shapes.RENDER:
                tag = shapes.Tag.last_in(body)
                asked = _REQUEST.decode(body).asked(self._request_id, tag)
                return _whole(replies.rendering(asked, tag))
            case shapes.EMBEDDINGS:
                inputs, tokens = _REQUEST.decode(body).input, len(body) // _BYTES_PER_TOKEN
                count = len(_INPUTS.decode(inputs))
                return _whole(replies.embeddings(self._request_id, count, tokens))
        return _whole(b'{"detail":"Not Found"}', status=b"404 Not Found")


async def _serve(step_time: float, ports: list[int]) -> None:
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(_Connection, "127.0.0.1", port, backlog=8192)
    due = time.monotonic()
    while True:
        due = max(due + step_time, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        for connection in list(_running):
            connection.step()


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(_serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))
