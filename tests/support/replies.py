"""Build requests for each API route, read the replies, and work out the right text."""

import json
from dataclasses import dataclass
from pathlib import Path

from engine_sim import language

FIXTURES = Path(__file__).parent.parent / "fixtures"
DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"
# The last events of a whole stream.
END = b'data: {"choices": [{"index": 0, "text": "", "finish_reason": "stop"}]}\n\n' + DONE
LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


@dataclass
class Answer:
    """A complete HTTP reply, which can be read in the format of any API route."""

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
        parts = self.body.split(b"\n\n")[:-1]
        payloads = [part.partition(b"data: ")[2] for part in parts if part[:1] != b":"]
        return ["[DONE]" if part == b"[DONE]" else json.loads(part) for part in payloads]

    @property
    def streamed(self):
        return self.headers["content-type"].startswith("text/event-stream")

    @property
    def usage(self):
        """The last `usage` object in the reply, on any route, whether streamed or not."""
        parts = [
            part for part in (self.events if self.streamed else [self.json]) if part != "[DONE]"
        ]
        return [usage for part in parts if (usage := part.get("response", part).get("usage"))][-1]

    @property
    def cached_tokens(self):
        usage = self.usage
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage.get("cache_read_input_tokens")

    @property
    def texts(self):
        """The text of each choice, on any route, whether streamed or not."""
        assert self.status == 200, self.body
        streamed = self.streamed
        if not streamed and "choices" not in self.json:
            return [self.json.get("output", [self.json])[0]["content"][0]["text"]]
        if streamed and self.body.startswith(b"event:"):
            assert self.events[-1]["type"] in LAST_EVENTS, self.events[-1]
            deltas = [e["delta"] for e in self.events if e["type"].endswith(("k_delta", "t.delta"))]
            return ["".join(delta if isinstance(delta, str) else delta["text"] for delta in deltas)]
        if streamed:
            assert self.events[-1] == "[DONE]", self.events[-1]
        texts = {}
        for part in self.events[:-1] if streamed else [self.json]:
            for choice in part["choices"]:
                message = choice.get("delta") or choice.get("message")
                text = (message.get("content") or "") if message else choice["text"]
                texts[choice["index"]] = texts.get(choice["index"], "") + text
        return [texts[index] for index in sorted(texts)]


def right_text(prompt, tokens, weights_version=0):
    """Return the text with which a simulated engine continues this prompt."""
    made = language.continuation(language.tokenize(prompt), tokens, weights_version)
    return language.detokenize(made)


def question(path, text, limit=6, stream=False, model="simulated"):
    """Build the body of a greedy request for at most `limit` tokens, in the format of `path`."""
    body = {"model": model, "stream": stream, "temperature": 0}
    if path.endswith("/responses"):
        return body | {"input": text, "max_output_tokens": limit}
    if stream and path.endswith("/completions"):
        body["stream_options"] = {"include_usage": True}
    if path == "/v1/completions":
        return body | {"prompt": text, "max_tokens": limit}
    return body | {"messages": [{"role": "user", "content": text}], "max_tokens": limit}


def right_answer(path, text, limit=6, weights_version=0):
    """Return a simulated engine's answer to `question(path, text, limit)`."""
    prompt = text if path == "/v1/completions" else f"<user> {text}\n<assistant>"
    return right_text(prompt, limit, weights_version)


def words(count, seed="w"):
    """Return a text that the simulator counts as `count` tokens."""
    return " ".join(f"{seed}{number}" for number in range(count))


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
    """Load a recorded exchange with vLLM, as its path, request body and raw reply."""
    request = (FIXTURES / f"{name}.request.http").read_bytes()
    response = (FIXTURES / f"{name}.response.http").read_bytes()
    return request.split()[1].decode(), request.partition(b"\r\n\r\n")[2], response


def without_comments(answer):
    return Answer(answer.status, answer.headers, answer.body.replace(COMMENT, b""))
