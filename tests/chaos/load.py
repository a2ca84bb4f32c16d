"""Mixed requests, each checked against the reply that the simulator must give."""

import asyncio
import contextlib
import random
import time
from collections import Counter, deque
from dataclasses import replace

import aiohttp

from engine_sim import language
from engine_sim.config import Config
from engine_sim.oracle import right_reply
from engine_sim.vocabulary import END_OF_TEXT
from tests.chaos import sglang
from tests.support import token_ids
from tests.support.agents import WEATHER, error_in, put_together
from tests.support.chats import Seen
from tests.support.replies import Answer, event, question, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, bearer
from tests.system.simulator.agents import SCHEMA, THINKS, TOOLS

WHOLE, CLEAR_ERROR, LEFT, WRONG, LOST = "whole", "clear error", "client left", "wrong", "lost"
DOOR_KILLED, WEIGHTS_GONE = "door killed", "weights gone"
TURNED_AWAY, MISSED_PAUSE, UNSENT = "turned away", "missed a pause", "port closed"
SHED = "shed"  # by a door that got too little CPU. Only the short runs of `make test` excuse that.
# How often a prompt is repeated if its KV may have been read late, for each rank to get it.
_REPEATS = 30
_DEADLINE = 60
# Without this limit, all the clients would soon wait for a door that is frozen.
_MOST_OPEN = 32
_COMPLAINTS_SHOWN = 40
PARSER = "trimming"
SECOND_MODEL = "small"
_ENGINE = Config("decode", parser=PARSER, version="0.32")
_SGLANG = Config("decode", parser=PARSER, family="sglang")
_SHARES_OF_MODELS = {None: 7, sglang.ROOMS: 2, sglang.PLAIN: 1}
_JSON = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
_ADAPTIVE, _EFFORT = {"type": "adaptive"}, {"effort": "low"}
_HASTY, _HASTY_TIMEOUT = "hasty", 0.05
# Wrong KV can only spread to another door in a cache that is shared.
TENANTS = {
    "chat": {"priority": "high", "private-cache": False},
    "batch": {"priority": "low", "private-cache": False, "queue-timeout": 120},
    "private": {"priority": "low", "weight": 2},
    _HASTY: {"priority": "low", "queue-timeout": _HASTY_TIMEOUT},
}
_SHARES_OF_TENANTS = 4, 3, 2, 1
# Each kind of request has a weight, the routes that it is sent on, and its fields.
_KINDS = {
    "text": (3, [COMPLETIONS, CHAT], {}),
    "two choices": (1, [COMPLETIONS, CHAT], {"n": 2}),
    "five choices": (1, [COMPLETIONS, CHAT], {"n": 5}),
    "text, named events": (1, [MESSAGES, RESPONSES], {}),
    "reasoning": (4, [CHAT], THINKS),
    "reasoning, messages": (1, [MESSAGES], {"thinking": _ADAPTIVE}),
    "reasoning, responses": (1, [RESPONSES], {"reasoning": _EFFORT}),
    "tools, messages": (1, [MESSAGES], {"thinking": _ADAPTIVE, "tools": [WEATHER[MESSAGES]]}),
    "one call, responses": (
        1,
        [RESPONSES],
        {"reasoning": _EFFORT, "tools": [WEATHER[RESPONSES]], "parallel_tool_calls": False},
    ),
    "reasoning, then JSON": (1, [CHAT], THINKS | {"response_format": _JSON}),
    "tools": (2, [CHAT], TOOLS),
    "reasoning and tools": (4, [CHAT], THINKS | TOOLS),
    "stop strings": (2, [COMPLETIONS, CHAT], {"stop": [" the ", "\n\nUser:"]}),
    "reasoning and stop strings": (2, [CHAT], THINKS | {"stop": ["stream flow", "idle"]}),
}


class Weights:
    """The versions of a deployment's weights. Each gives its own text."""

    def __init__(self):
        self.oldest = self.newest = 1  # of those that an engine may have
        self.cut_off = set()  # those whose last decoder was stopped without a drain
        self.release = 1  # which engines show as their root. Weights loaded in place keep it.

    def add(self, in_place=False):
        self.newest += 1
        self.release += not in_place

    def cut_off_old(self):
        self.cut_off.add(self.oldest)

    def drop_old(self):
        self.oldest = self.newest


class Load:
    """Sends random requests to the front doors, and counts how they turn out."""

    def __init__(self, doors, weights, weights_of_sglang, seed, report):
        self.outcomes = Counter()
        self.streams = Counter()  # by their kind
        self.errors = Counter()  # that were excused, by the stream's kind
        self.complaints = []
        self.slowest = 0.0
        self.sent = 0
        self.asks_second = False  # whether some requests are for the second deployment
        self.open_to_second = 0
        self.life_of = {}  # the process of a front door that took each request, by its id
        self.crashes = sglang.Crashes()
        self._doors = doors
        self._weights_of_sglang = weights_of_sglang
        self._weights = weights
        self._retries = deque()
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
                self.complain(f"{outcome} after {time.monotonic() - started:.1f} s: {detail}")

    def complain(self, complaint):
        self.complaints.append(complaint)
        if len(self.complaints) <= _COMPLAINTS_SHOWN:
            self._report(f"{time.strftime('%X')} {complaint}")

    async def _ask(self, number):
        rng = random.Random(f"{self._seed} {number}")
        # A repeated prompt exposes any bad KV that its first request left in a prefix cache.
        topic = number - rng.randint(1, 200) if rng.random() < 0.1 else number
        # A killed door's prompts wait for its restart, so that the new process gets its share.
        if number % 2 and self._retries and all(door.life.is_listed for door in self._doors):
            topic = self._retries.popleft()
        tenant, kind, path, text = self._prompt(topic)
        stream, fields = rng.random() < (0.9 if tenant == "chat" else 0.7), _KINDS[kind][2]
        # An agent's reply mostly runs to its own end.
        is_short = not (fields.keys() - {"n", "stop"}) or rng.random() < 0.1
        body = question(path, text, rng.randint(1, 40) if is_short else 200, stream) | fields
        leaves = rng.random() < 0.1
        if is_second := rng.random() < 0.1 and self.asks_second and not leaves:
            body["model"] = SECOND_MODEL
            # Only its decoders serve the route for token ids.
            if kind == "text" and path == COMPLETIONS:
                kind, path, limit = "token ids", token_ids.GENERATE, body["max_tokens"]
                ids = language.tokenize(text)
                body = token_ids.ask_ids(ids, stream, SECOND_MODEL, max_tokens=limit)
        weights, headers = self._weights, {}
        [model] = rng.choices(list(_SHARES_OF_MODELS), _SHARES_OF_MODELS.values())
        if is_sglang := model in self._weights_of_sglang and not is_second:
            steering, headers = sglang.steering(rng) if rng.random() < 0.2 else ({}, {})
            body |= steering | {"model": model}
            # Only these can be resumed, so they must last long enough to be cut.
            if path == COMPLETIONS and "n" not in body:
                body["max_tokens"] *= 8
            weights, kind = self._weights_of_sglang[model], f"SGLang, {kind}"
        has_met_crash = self.crashes.watch(model)
        listed = [door for door in self._doors if door.life.is_listed]
        door = rng.choice([one for one in listed if len(one.life.open) < _MOST_OPEN] or listed)
        request_id = str(number)
        life = self.life_of[request_id] = door.life
        oldest, answer = weights.oldest, Answer(0, {}, b"")
        self.open_to_second += is_second
        try:
            async with asyncio.timeout(rng.uniform(0, 0.15) if leaves else _DEADLINE):
                await post(door, path, body, request_id, tenant, answer, headers)
            is_cut = False
        except TimeoutError:
            return (LEFT, "") if leaves else (LOST, f"{number}, {path}: no answer in {_DEADLINE} s")
        except aiohttp.ClientError as error:
            if life.is_draining and isinstance(error, aiohttp.ClientConnectorError):
                return UNSENT, ""  # a balancer would have taken it to another door
            if not life.may_break(request_id):
                return LOST, f"{life.name}, {path}: {error!r}"
            was_waiting = request_id in life.last_open and not answer.body
            self._retries += [topic] * (_REPEATS if was_waiting else 1)
            is_cut = True
        finally:
            self.open_to_second -= is_second
        if tenant == _HASTY and answer.status == 429 and b" %g s" % _HASTY_TIMEOUT in answer.body:
            return TURNED_AWAY, ""
        if is_shed(answer):
            return SHED, ""
        versions = [0] if is_second else range(weights.newest, oldest - 1, -1)
        outcome = _outcome(answer, path, body, weights, versions, is_cut)
        if is_sglang and outcome in (CLEAR_ERROR, LOST) and answer.status == 200:
            outcome = _error_of_sglang(answer, path, outcome) if has_met_crash() else LOST
        # A stream that has begun must not be resumed across a pause, so it can only fail.
        has_missed_pause = request_id in life.missed_pause and not is_sglang
        if outcome == LOST and has_missed_pause and answer.status == 200:
            outcome = MISSED_PAUSE
        self.streams[kind] += stream
        self.errors[kind] += outcome in (CLEAR_ERROR, sglang.CRASHED)
        asked = f"request {number} with prompt {topic}, {tenant}, {kind}, {path} {stream=}"
        asked += f" for {body['model']}"
        return outcome, f"{life.name}, {asked}: {answer.status} {answer.body[-400:]!r}"

    @property
    def has_retries(self):
        return bool(self._retries)

    def _prompt(self, topic):
        rng = random.Random(f"{self._seed} prompt {topic}")
        [kind] = rng.choices(list(_KINDS), [weight for weight, *_ in _KINDS.values()])
        [tenant] = rng.choices(list(TENANTS), _SHARES_OF_TENANTS)
        text = f"{topic} {words(rng.choice([3, 40, 400]))}"
        return tenant, kind, rng.choice(_KINDS[kind][1]), text


def is_shed(answer):
    return answer.status == 429 and b"event loop has been running late" in answer.body


def key_of(tenant):
    return f"key-of-{tenant}"


async def post(door, path, body, request_id, tenant, answer, more_headers=()):
    """Fill in `answer` as it arrives, so that it has the start of a reply that is cut off."""
    headers = {"x-sim-tag": request_id, "x-request-id": request_id, **bearer(key_of(tenant))}
    headers.update(more_headers)
    client, life = door.client, door.life
    with life.serving(request_id):
        async with client.http.post(client.url + path, json=body, headers=headers) as response:
            answer.status, answer.headers = response.status, response.headers
            async for data in response.content.iter_any():
                answer.body += data
    # Workers whose supervisor is killed end their requests with an error. For a stream that was
    # being resumed, that names the cut.
    was_killed = life.last_counts is not None and life.may_break(request_id)
    if was_killed and (at := answer.body.find(b'"error":{')) > 0:
        answer.body = b"".join(answer.body[:at].rpartition(b"\n\n")[:2])
        answer.status = 200 if answer.status == 200 else 0
        raise aiohttp.ServerDisconnectedError
    if answer.status == 200:
        life.note_answer(request_id)


def _is_sglang(body):
    return body["model"] in sglang.ROLES


def _outcome(answer, path, body, weights, versions, is_cut):
    """The whole reply must come from one of the `versions` of the weights."""
    if answer.status != 200:
        return LOST if answer.status else DOOR_KILLED
    if path == token_ids.GENERATE:
        return _outcome_of_ids(answer, body, is_cut)
    outcomes = set()
    for version in versions:
        engine = replace(_SGLANG if _is_sglang(body) else _ENGINE, weights_version=version)
        right = right_reply(path, body | {"model": engine.model}, engine)
        if engine.is_sglang and right.finish_reason != "length":
            right = replace(right, stop_reason=right.stop_reason or END_OF_TEXT)
        with contextlib.suppress(AssertionError, LookupError):
            outcome = (_judge_start if is_cut else _judge)(answer, path, body, right)
            is_orphan = outcome == LOST and version in weights.cut_off
            outcomes.add(WEIGHTS_GONE if is_orphan and "weights" in Seen(answer).error else outcome)
    return min(outcomes, key=lambda outcome: outcome == LOST, default=WRONG)


def _outcome_of_ids(answer, body, is_cut):
    if is_cut:
        return DOOR_KILLED
    if answer.streamed and answer.events[-1] != "[DONE]":
        return LOST
    prompt, limit = body["token_ids"], body["sampling_params"]["max_tokens"]
    right = [token_ids.right_ids(prompt, limit)], [len(prompt), limit, len(prompt) + limit]
    return WHOLE if (token_ids.ids_in(answer), token_ids.token_counts(answer)) == right else WRONG


def _error_of_sglang(answer, path, on_vllm):
    """Judge a stream that has met a crash and ended in an error."""
    if sglang.cannot_survive_crash(answer, path):
        return sglang.CRASHED
    return on_vllm if path == COMPLETIONS else LOST


def _judge_start(answer, path, body, right):
    """Raises if what a client got before its door was killed is not the start of the reply."""
    events = answer.body.rpartition(b"\n\n")[0].removesuffix(b"\n\ndata: [DONE]")
    if not (answer.streamed and events):
        return DOOR_KILLED
    start = Answer(answer.status, answer.headers, events + b"\n\n")
    if path in (MESSAGES, RESPONSES):
        assert right.content.startswith(*_texts(start, path))
    elif body.get("n", 1) == 1 and "error" not in start.events[-1]:
        start.body += event({"error": {"message": DOOR_KILLED}})
        Seen(start).check(right)
    return DOOR_KILLED


def _judge(answer, path, body, right):
    """Raises for a wrong reply. An error is excused only inside a stream that cannot be resumed."""
    samples = body.get("n", 1)
    assert b'"sglext":{' not in answer.body  # the ids that only the proxy has asked for
    if answer.streamed and path in (COMPLETIONS, CHAT) and samples == 1:
        seen = Seen(answer)
        seen.check(right)
        if not seen.error:
            assert seen.usage.get("reasoning_tokens") in (None, right.reasoning_tokens)
            return WHOLE
        return CLEAR_ERROR if "response_format" in body and seen.content else LOST
    if answer.streamed and path in (MESSAGES, RESPONSES):
        reasoning, text, calls = put_together(answer)
        assert right.reasoning.startswith(reasoning)
        assert right.content.startswith(text)
        if _is_sglang(body) and answer.events[-1]["type"] == "response.failed":
            return CLEAR_ERROR
        assert error_in(answer) or (reasoning, calls) == (right.reasoning, right.calls)
    if answer.streamed and any("error" in event for event in answer.events):
        return CLEAR_ERROR
    made = answer.usage.get("completion_tokens", answer.usage.get("output_tokens"))
    assert made == len(right.token_ids) * samples
    assert _texts(answer, path) == [right.content] * samples
    if path == CHAT and not answer.streamed:
        message = answer.json["choices"][0]["message"]
        calls = [one["function"] for one in message.get("tool_calls") or ()]
        assert [(call["name"], call["arguments"]) for call in calls] == right.calls
        name = "reasoning_content" if _is_sglang(body) else "reasoning"
        assert (message.get(name) or "") == right.reasoning
    return WHOLE


def _texts(answer, path):
    """Each choice's text, without its reasoning."""
    if path == CHAT and not answer.streamed:
        return [choice["message"]["content"] or "" for choice in answer.json["choices"]]
    if path in (COMPLETIONS, CHAT):
        return answer.texts
    if answer.streamed:
        return [put_together(answer)[1]]
    parts = answer.json["content"] if path == MESSAGES else []
    parts += [part for item in answer.json.get("output", ()) for part in item.get("content") or ()]
    return ["".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))]
