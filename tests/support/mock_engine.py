"""An engine that records exactly what it is sent, and answers exactly as a test says."""

import asyncio
import contextlib
import json
import re
from dataclasses import dataclass, field

from tests.support.replies import END
from tests.support.waiting import until

KV_PARAMS = {"do_remote_prefill": True, "remote_engine_id": "e1"}


class _AnySalt:
    """Equals any `cache_salt` that a proxy has made."""

    def __eq__(self, other):
        return isinstance(other, str) and re.fullmatch("[0-9a-f]{64}", other) is not None


SALT = _AnySalt()


@dataclass
class Request:
    """A request that the mock engine has received, with the means to answer it."""

    target: str
    headers: dict
    body: bytes
    connection: int
    writer: asyncio.StreamWriter
    closed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def json(self):
        return json.loads(self.body)

    def reply(self, body, status=200, content_type="application/json", extra=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"HTTP/1.1 {status} X\r\ncontent-type: {content_type}\r\n{extra}"
        self.writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)

    def start_stream(self):
        self.writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
            b"transfer-encoding: chunked\r\n\r\n"
        )

    def chunk(self, data):
        self.writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self, last=b""):
        if last:
            self.chunk(last)
        self.chunk(b"")

    def cut(self):
        self.writer.close()


class MockEngine:
    """Keeps each client's POST in `requests`. The test answers it, or else `answer` does."""

    def __init__(self, answer=None):
        self.answer = answer
        self.health = 200  # the status of /health, or None to leave probes unanswered
        self.models = None
        self.pages = {}  # the bodies of the replies to other GETs, by path
        self.requests = []
        self.questions = []  # the POSTs that a proxy has sent by itself, to learn about the engine
        self.answer_question = as_any_engine
        self.gets = []
        self.probes = self.listings = 0
        self._taken = 0
        self._connections = 0
        self._writers = set()

    async def start(self, port, host="127.0.0.1", ssl=None):
        self._server = await asyncio.start_server(self._serve, host, port, ssl=ssl, backlog=1024)
        self.port = port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    async def stop(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        await until(lambda: not self._writers)

    async def next_request(self):
        """Wait for the oldest POST that this method has not returned yet."""
        await until(lambda: len(self.requests) > self._taken)
        self._taken += 1
        return self.requests[self._taken - 1]

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        self._connections += 1
        connection, request = self._connections, None
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                request = Request(start.split()[1], headers, body, connection, writer)
                if not writer.is_closing():
                    self._dispatch(start.split()[0], request)
        if request:
            request.closed.set()
        writer.close()
        self._writers.remove(writer)

    def _dispatch(self, method, request):
        if request.headers.get("x-request-id", "").startswith("lockstep-probe-"):
            self.questions.append(request)
            self.answer_question(request)
        elif method == "POST":
            self.requests.append(request)
            if self.answer:
                self.answer(request)
        elif request.target == "/health":
            self.probes += 1
            if self.health:
                request.reply(b"", self.health)
        elif self.pages.get(request.target) is not None:
            self.gets.append(request.target)
            request.reply(self.pages[request.target])
        elif self.models is None:
            request.reply(b"<h1>Not Found</h1>", 404, "text/html")
        else:
            self.listings += request.target == "/v1/models"
            request.reply({"object": "list", "data": [{"id": name} for name in self.models]})


def prefilled(request):
    """Answer as a prefiller does."""
    request.reply({"choices": [{"text": "x"}], "kv_transfer_params": KV_PARAMS})


def whole_answer(path):
    content = [{"type": "text", "text": "decoded"}]
    shapes = {
        "/v1/messages": {"content": content, "stop_reason": "end_turn"},
        "/v1/responses": {"output": [{"content": content}], "status": "completed"},
    }
    return shapes.get(path, {"choices": [{"index": 0, "text": "decoded", "finish_reason": "stop"}]})


def decoded(request):
    """Answer as a decoder does, with the text "decoded" and without streaming."""
    request.reply(whole_answer(request.target.partition("?")[0]))


def as_any_engine(request):
    """Answer in whichever role the request asks for, and check none of its fields."""
    params = request.json.get("kv_transfer_params") or {}
    (prefilled if params.get("do_remote_decode") else decoded)(request)


class Flood:
    """Streams a block of bytes many times, as fast as the proxy reads it."""

    def __init__(self, request, block, times):
        self.written = 0
        self.task = asyncio.create_task(self._write(request, block, times))

    async def _write(self, request, block, times):
        for _ in range(times):
            request.chunk(block)
            await request.writer.drain()
            self.written += 1
        request.end_stream(END)
