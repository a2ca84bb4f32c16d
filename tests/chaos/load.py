"""Mixed requests, each checked against the reply that the simulator must give."""

import asyncio
import random
import time
from collections import Counter

import aiohttp

from engine_sim.config import Config
from engine_sim.oracle import right_reply
from tests.support.chats import Seen
from tests.support.replies import question, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.system.simulator.agents import SCHEMA, THINKS, TOOLS

WHOLE, CLEAR_ERROR, LEFT, WRONG, LOST = "whole", "clear error", "client left", "wrong", "lost"
_DEADLINE = 60
_COMPLAINTS_SHOWN = 40
PARSER = "trimming"
SECOND_MODEL = "small"
_ENGINE = Config("decode", parser=PARSER, version="0.32")
_JSON = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
# Each kind of request has a weight, the routes that it is sent on, and its fields.
_KINDS = {
    "text": (3, [COMPLETIONS, CHAT], {}),
    "two choices": (1, [COMPLETIONS, CHAT], {"n": 2}),
    "text, named events": (1, [MESSAGES, RESPONSES], {}),
    "reasoning": (4, [CHAT], THINKS),
    "reasoning, messages": (1, [MESSAGES], {"thinking": {"type": "adaptive"}}),
    "reasoning, responses": (1, [RESPONSES], {"reasoning": {"effort": "low"}}),
    "reasoning, then JSON": (1, [CHAT], THINKS | {"response_format": _JSON}),
    "tools": (2, [CHAT], TOOLS),
    "reasoning and tools": (4, [CHAT], THINKS | TOOLS),
    "stop strings": (2, [COMPLETIONS, CHAT], {"stop": [" the ", "\n\nUser:"]}),
    "reasoning and stop strings": (2, [CHAT], THINKS | {"stop": ["stream flow", "idle"]}),
}


class Load:
    """Sends random requests to the front door, and counts how they turn out."""

    def __init__(self, client, seed, report):
        self.outcomes = Counter()
        self.streams = Counter()  # by their kind
        self.errors = Counter()  # that were excused, by the stream's kind
        self.complaints = []
        self.slowest = 0.0
        self.sent = 0
        self.asks_second = False  # whether some requests are for the second deployment
        self.open_to_second = 0
        self._client = client
        self._seed = seed
        self._report = report

    async def keep_asking(self, is_enough):
        while not is_enough():
            self.sent += 1
            started = time.monotonic()
            outcome, detail = await self._ask(self.sent)
            self.slowest = max(self.slowest, time.monotonic() - started)
            self.outcomes[outcome] += 1
            if outcome in (WRONG, LOST):
                waited = time.monotonic() - started
                self.complaints.append(f"{outcome} after {waited:.1f} s: {detail}")
                if len(self.complaints) <= _COMPLAINTS_SHOWN:
                    self._report(f"{time.strftime('%X')} {self.complaints[-1]}")

    async def _ask(self, number):
        rng = random.Random(f"{self._seed} {number}")
        # A repeated prompt exposes any bad KV that its first request left in a prefix cache.
        topic = number - rng.randint(1, 200) if rng.random() < 0.1 else number
        kind, path, text = self._prompt(topic)
        stream, fields = rng.random() < 0.8, _KINDS[kind][2]
        # An agent's reply mostly runs to its own end.
        is_short = not (fields.keys() - {"n", "stop"}) or rng.random() < 0.1
        body = question(path, text, rng.randint(1, 40) if is_short else 200, stream) | fields
        leaves = rng.random() < 0.1
        if is_second := rng.random() < 0.1 and self.asks_second and not leaves:
            body["model"] = SECOND_MODEL
        self.open_to_second += is_second
        try:
            async with asyncio.timeout(rng.uniform(0, 0.15) if leaves else _DEADLINE):
                answer = await self._client.post(body, path)
        except TimeoutError:
            return (LEFT, "") if leaves else (LOST, f"{path} got no answer in {_DEADLINE} s")
        except aiohttp.ClientError as error:
            return LOST, f"{path}: {error!r}"
        finally:
            self.open_to_second -= is_second
        try:
            outcome = _judge(answer, path, body) if answer.status == 200 else LOST
        except (AssertionError, LookupError):
            outcome = WRONG
        self.streams[kind] += stream
        self.errors[kind] += outcome == CLEAR_ERROR
        asked = f"request {number} with prompt {topic}, {kind}, {path} {stream=} {is_second=}"
        return outcome, f"{asked}: {answer.status} {answer.body[-400:]!r}"

    def _prompt(self, topic):
        rng = random.Random(f"{self._seed} prompt {topic}")
        [kind] = rng.choices(list(_KINDS), [weight for weight, *_ in _KINDS.values()])
        return kind, rng.choice(_KINDS[kind][1]), f"{topic} {words(rng.choice([3, 40, 400]))}"


def _judge(answer, path, body):
    """Raises for a wrong reply. An error is excused only inside a stream that cannot be resumed."""
    right = right_reply(path, body | {"model": _ENGINE.model}, _ENGINE)
    samples = body.get("n", 1)
    if answer.streamed and path in (COMPLETIONS, CHAT) and samples == 1:
        seen = Seen(answer)
        seen.check(right)
        if not seen.error:
            return WHOLE
        return CLEAR_ERROR if "response_format" in body and seen.content else LOST
    if answer.streamed and any("error" in event for event in answer.events):
        return CLEAR_ERROR
    made = answer.usage.get("completion_tokens", answer.usage.get("output_tokens"))
    assert made == len(right.token_ids) * samples
    assert _texts(answer, path) == [right.content] * samples
    if path == CHAT and not answer.streamed:
        message = answer.json["choices"][0]["message"]
        calls = [one["function"] for one in message.get("tool_calls") or ()]
        assert [(call["name"], call["arguments"]) for call in calls] == right.calls
        assert (message.get("reasoning") or "") == right.reasoning
    return WHOLE


def _texts(answer, path):
    """Each choice's text, without its reasoning."""
    if path == CHAT and not answer.streamed:
        return [choice["message"]["content"] or "" for choice in answer.json["choices"]]
    if path in (COMPLETIONS, CHAT):
        return answer.texts
    if answer.streamed:
        deltas = [event for event in answer.events if "delta" in event]
        if path == MESSAGES:
            return ["".join(event["delta"].get("text", "") for event in deltas)]
        return ["".join(e["delta"] for e in deltas if e["type"] == "response.output_text.delta")]
    parts = answer.json["content"] if path == MESSAGES else []
    parts += [part for item in answer.json.get("output", ()) for part in item["content"] or ()]
    return ["".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))]
