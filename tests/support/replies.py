import json
from dataclasses import dataclass
from pathlib import Path

from engine_sim import language

FIXTURES = Path(__file__).parent.parent / "fixtures"
DONE = b"data: [DONE]\n\n"


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        assert self.headers["content-type"] == "application/json"
        assert set(self.json["error"]) == {"message", "type", "param", "code"}
        assert self.json["error"]["code"] == self.status
        return self.json["error"]["message"]

    @property
    def events(self):
        assert self.body.endswith(b"\n\n")
        payloads = [part.removeprefix(b"data: ") for part in self.body.split(b"\n\n")[:-1]]
        return ["[DONE]" if part == b"[DONE]" else json.loads(part) for part in payloads]

    @property
    def texts(self):
        """Each choice's text, whatever the route, streamed or not."""
        assert self.status == 200, self.body
        streamed = self.headers["content-type"].startswith("text/event-stream")
        if streamed:
            assert self.events[-1] == "[DONE]", self.events[-1]
        texts = {}
        for part in self.events[:-1] if streamed else [self.json]:
            for choice in part["choices"]:
                message = choice.get("delta") or choice.get("message")
                text = message["content"] if message else choice["text"]
                texts[choice["index"]] = texts.get(choice["index"], "") + text
        return [texts[index] for index in sorted(texts)]


def right_text(prompt, tokens):
    return language.detokenize(language.continuation(language.tokenize(prompt), tokens))


def event(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def unchunk(data):
    body = b""
    while size := int(data[: data.index(b"\r\n")], 16):
        start = data.index(b"\r\n") + 2
        body, data = body + data[start : start + size], data[start + size + 2 :]
    return body


def parse_response(data):
    head, _, body = data.partition(b"\r\n\r\n")
    status, *lines = head.decode().split("\r\n")
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    chunked = headers.get("transfer-encoding") == "chunked"
    return Answer(int(status.split()[1]), headers, unchunk(body) if chunked else body)


def capture(name):
    """A real exchange with vLLM: the path, the request's body, and the reply's bytes."""
    request = (FIXTURES / f"{name}.request.http").read_bytes()
    response = (FIXTURES / f"{name}.response.http").read_bytes()
    return request.split()[1].decode(), request.partition(b"\r\n\r\n")[2], response
