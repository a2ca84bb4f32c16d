"""Mixed requests, each checked against the text that the simulator must give."""

import asyncio
import random
import time
from collections import Counter

import aiohttp

from tests.support.replies import question, right_answer, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES

WHOLE, CLEAR_ERROR, LEFT, WRONG, LOST = "whole", "clear error", "client left", "wrong", "lost"
_DEADLINE = 60
_COMPLAINTS_SHOWN = 40


class Load:
    """Sends random requests to the front door, and counts how they turn out."""

    def __init__(self, client, seed, report):
        self.outcomes = Counter()
        self.complaints = []
        self.slowest = 0.0
        self.sent = 0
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
        path, text = self._prompt(topic)
        limit = rng.randint(1, 40)
        stream, samples = rng.random() < 0.7, 1
        body = question(path, text, limit, stream)
        if path in (COMPLETIONS, CHAT) and rng.random() < 0.05:
            samples = body["n"] = 2
        leaves = rng.random() < 0.1
        try:
            async with asyncio.timeout(rng.uniform(0, 0.15) if leaves else _DEADLINE):
                answer = await self._client.post(body, path)
        except TimeoutError:
            return (LEFT, "") if leaves else (LOST, f"{path} got no answer in {_DEADLINE} s")
        except aiohttp.ClientError as error:
            return LOST, f"{path}: {error!r}"
        resumable = path in (COMPLETIONS, CHAT) and samples == 1
        outcome = _judge(answer, [right_answer(path, text, limit)] * samples, limit, resumable)
        asked = f"request {number} with prompt {topic}, {path} {stream=}"
        return outcome, f"{asked}: {answer.status} {answer.body[-400:]!r}"

    def _prompt(self, topic):
        rng = random.Random(f"{self._seed} prompt {topic}")
        path = rng.choice([COMPLETIONS, CHAT] * 3 + [RESPONSES, MESSAGES])
        return path, f"{topic} {words(rng.choice([3, 40, 400]))}"


def _judge(answer, right, limit, resumable):
    """Classify a reply. An error is excused only inside a stream that cannot be resumed."""
    if answer.status != 200:
        return LOST
    if answer.streamed and any("error" in event for event in answer.events):
        return LOST if resumable else CLEAR_ERROR
    try:
        made = answer.usage.get("completion_tokens", answer.usage.get("output_tokens"))
        if (answer.texts, made) != (right, limit * len(right)):
            return WRONG
    except (AssertionError, LookupError):
        return WRONG
    if answer.streamed and resumable:
        events = answer.events[:-1]
        finishes = sum(bool(c["finish_reason"]) for event in events for c in event["choices"])
        if (len({event["id"] for event in events}), finishes) != (1, 1):
            return WRONG
    return WRONG if b'token_ids":[' in answer.body else WHOLE
