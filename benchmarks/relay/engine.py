"""An engine that costs next to nothing, so that the proxy is what gets measured.

Every open stream gets one token per step, each in its own write, in vLLM's format. A token's
text is the time at which it was written. A first token and a prefill's reply are sent at once.
If a proxy asks for token ids, the engine adds them as vLLM does, with the prompt's ids in the
first event.
"""

import asyncio
import json
import re
import sys
import time
from typing import cast

import httptools
import uvloop

from proxy_core.server.process import raise_open_file_limit

_EVENT = (
    b'data: {"id":"cmpl-978acac7b8b6aea3","object":"text_completion","created":1798173104,'
    b'"model":"bench","choices":[{"index":0,"text":"%019d","logprobs":null,'
    b'"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":null}]}\n\n'
)
_CHUNK = b"%x\r\n%b\r\n" % (len(_EVENT % 0), _EVENT)
_ID_EVENT = _EVENT.replace(b'"token_ids":null', b'"token_ids":[28214]')
_ID_CHUNK = b"%x\r\n%b\r\n" % (len(_ID_EVENT % 0), _ID_EVENT)
_BYTES_PER_TOKEN = 4
_END = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_PREFILLED = {
    "id": "cmpl-978acac7b8b6aea3",
    "choices": [{"index": 0, "text": "x", "finish_reason": "length"}],
    "usage": {"prompt_tokens": 1000, "total_tokens": 1001, "completion_tokens": 1},
    "kv_transfer_params": {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [list(range(64))],
        "remote_engine_id": "57c5e45b-52db-438d-a6b7-4c54e9a7d7bd",
        "remote_request_id": "cmpl-978acac7b8b6aea3-0-b7af1ea4",
        "remote_host": "127.0.0.1",
        "remote_port": 5600,
        "tp_size": 1,
    },
}
_MODELS = {"object": "list", "data": [{"id": "bench", "object": "model"}]}
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_STREAMED = re.compile(rb'"stream": ?true')
_WANTS_IDS = re.compile(rb'"return_token_ids": ?true')
# The fields that matter lie before or after the prompt, so its middle is never searched.
_EDGE = 2048

_tokens_left: dict[asyncio.Transport, int] = {}
_chunks: dict[asyncio.Transport, bytes] = {}


def _whole(payload: object) -> bytes:
    body = json.dumps(payload).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


class _Connection(asyncio.Protocol):
    """One connection to the engine, which answers probes and prefills, and starts streams."""

    _prefilled, _models = _whole(_PREFILLED), _whole(_MODELS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._start = self._end = b""
        self._size = 0

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        _tokens_left.pop(self._transport, None)
        _chunks.pop(self._transport, None)

    def on_body(self, data: bytes) -> None:
        self._size += len(data)
        self._start += data[: _EDGE - len(self._start)]
        self._end = (self._end + data[-_EDGE:])[-_EDGE:]

    def on_message_complete(self) -> None:
        edges, self._start, self._end = self._start + self._end, b"", b""
        size, self._size = self._size, 0
        if _STREAMED.search(edges) and (limit := _MAX_TOKENS.search(edges)):
            self._transport.write(_STREAM_HEAD)
            _tokens_left[self._transport] = int(limit[1])
            wants_ids = _WANTS_IDS.search(edges)
            _chunks[self._transport] = _ID_CHUNK if wants_ids else _CHUNK
            _emit(self._transport, _first_id_chunk(size) if wants_ids else _CHUNK)
        else:
            self._transport.write(self._prefilled if edges else self._models)


def _first_id_chunk(body_size: int) -> bytes:
    ids = b'"prompt_token_ids":[%b1]' % (b"28214," * (body_size // _BYTES_PER_TOKEN))
    event = _ID_EVENT.replace(b'"prompt_token_ids":null', ids)
    return b"%x\r\n%b\r\n" % (len(event) + len(_ID_EVENT % 0) - len(_ID_EVENT), event)


def _emit(transport: asyncio.Transport, chunk: bytes) -> None:
    _tokens_left[transport] -= 1
    if not _tokens_left[transport]:
        event = chunk.partition(b"\r\n")[2][:-2].replace(b'reason":null', b'reason":"length"', 1)
        chunk = b"%x\r\n%b\r\n" % (len(event % 0), event)
    if not transport.is_closing():
        transport.write(chunk % time.monotonic_ns())
        if not _tokens_left[transport]:
            del _tokens_left[transport]
            transport.write(_END)


async def _serve(step_time: float, ports: list[int]) -> None:
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(_Connection, "127.0.0.1", port, backlog=8192)
    due = time.monotonic()
    while True:
        due = max(due + step_time, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        for transport in list(_tokens_left):
            _emit(transport, _chunks[transport])


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(_serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))
