"""An engine that costs next to nothing, so that the proxy is what gets measured.

Every open stream gets one token per step, and each event has its own write. The start of the prompt
names the shape of the events. A first token and a prefill's reply are sent at once. If a proxy asks
for token ids, the engine adds them as vLLM does, with the prompt's ids in the first event.
"""

import asyncio
import functools
import json
import re
import sys
import time
from typing import cast

import httptools
import uvloop

from benchmarks.relay import shapes
from benchmarks.relay.events import Asked, Steps
from proxy_core.server.process import raise_open_file_limit

_SHAPES = {shape.name.encode(): shape for shape in (shapes.TIMED, *shapes.SHAPES.values())}
_BYTES_PER_TOKEN = 4
_END = b"0\r\n\r\n"
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_KV_PARAMS = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [list(range(64))],
    "remote_engine_id": "57c5e45b-52db-438d-a6b7-4c54e9a7d7bd",
    "remote_request_id": "cmpl-978acac7b8b6aea3-0-b7af1ea4",
    "remote_host": "127.0.0.1",
    "remote_port": 5600,
    "tp_size": 1,
}
_MESSAGE = {"role": "assistant", "content": "x"}
_INCOMPLETE = {"object": "response", "status": "incomplete"}
_MODELS = {"object": "list", "data": [{"id": "bench", "object": "model"}]}
_MAX_TOKENS = re.compile(rb'"max_(?:output_)?tokens": ?(\d+)')
_SHAPE = re.compile(rb'"<([\w-]+)> ')
_STREAMED = re.compile(rb'"stream": ?true')
_WANTS_IDS = re.compile(rb'"return_token_ids": ?true')
_WANTS_USAGE = re.compile(rb'"include_usage": ?true')
_WANTS_CONTINUOUS_USAGE = re.compile(rb'"continuous_usage_stats": ?true')
_PREFILLED_TOKENS = re.compile(rb'"remote_num_tokens": ?(\d+)')
_GIVEN_IDS = re.compile(rb"(?:,\d+){200}\]")
# The fields that matter lie before or after the prompt, so its middle is never searched.
_EDGE = 2048

_tokens_left: dict[asyncio.Transport, int] = {}
_steps: dict[asyncio.Transport, Steps] = {}


def _whole(payload: object) -> bytes:
    body = json.dumps(payload, separators=(",", ":")).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


@functools.lru_cache(maxsize=64)
def _prefilled(path: str, tokens: int, with_ids: bool) -> bytes:
    ids = json.loads(Asked(tokens, 1, with_ids, False, False).prompt_ids())
    usage = {"prompt_tokens": tokens, "total_tokens": tokens + 1, "completion_tokens": 1}
    choice, fields = {"index": 0, "finish_reason": "length"}, dict[str, object]()
    if path == shapes.COMPLETIONS:
        fields["choices"] = [choice | {"text": "x", "prompt_token_ids": ids}]
    elif path == shapes.CHAT:
        fields |= {"choices": [choice | {"message": _MESSAGE}], "prompt_token_ids": ids}
    else:
        usage = {"input_tokens": tokens, "output_tokens": 1}
        is_message = path == shapes.MESSAGES
        fields |= {"type": "message", "stop_reason": "max_tokens"} if is_message else _INCOMPLETE
    fields |= {"usage": usage, "kv_transfer_params": _KV_PARAMS | {"remote_num_tokens": tokens}}
    return _whole({"id": "cmpl-978acac7b8b6aea3", **fields})


class _Connection(asyncio.Protocol):
    """One connection to the engine, which answers probes and prefills, and starts streams."""

    _models = _whole(_MODELS)
    _last_ids = 0  # how many it last returned. All the prompts of one load are alike.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._start = self._end = b""
        self._size = 0

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        _tokens_left.pop(self._transport, None)
        _steps.pop(self._transport, None)

    def on_body(self, data: bytes) -> None:
        self._size += len(data)
        self._start += data[: _EDGE - len(self._start)]
        self._end = (self._end + data[-_EDGE:])[-_EDGE:]

    def on_message_complete(self) -> None:
        edges, self._start, self._end = self._start + self._end, b"", b""
        size, self._size = self._size, 0
        if not edges:
            self._transport.write(self._models)
            return
        shape = _SHAPES[named[1]] if (named := _SHAPE.search(edges)) else shapes.TIMED
        tokens, wants_ids = size // _BYTES_PER_TOKEN, bool(_WANTS_IDS.search(edges))
        if _STREAMED.search(edges) and (limit := _MAX_TOKENS.search(edges)):
            # The two legs' bodies differ in size, but a proxy checks that their prompts do not.
            if size > 8 * _EDGE and _GIVEN_IDS.search(edges):
                tokens = self._last_ids
            elif prefilled := _PREFILLED_TOKENS.search(edges):
                tokens = int(prefilled[1])
            asked = Asked(
                prompt_tokens=tokens,
                tokens=int(limit[1]),
                ids=wants_ids,
                usage=bool(_WANTS_USAGE.search(edges)),
                continuous_usage=bool(_WANTS_CONTINUOUS_USAGE.search(edges)),
            )
            self._transport.write(_STREAM_HEAD)
            _tokens_left[self._transport] = asked.tokens
            _steps[self._transport] = shape.write(asked)
            _emit(self._transport)
        else:
            if wants_ids and size > _EDGE:
                _Connection._last_ids = tokens
            self._transport.write(_prefilled(shape.path, tokens, wants_ids))


def _emit(transport: asyncio.Transport) -> None:
    if transport.is_closing():
        return
    for event in next(_steps[transport]):
        transport.write(b"%x\r\n%b\r\n" % (len(event), event))
    _tokens_left[transport] -= 1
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
            _emit(transport)


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(_serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))
