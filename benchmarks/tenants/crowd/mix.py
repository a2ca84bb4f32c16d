"""What each tenant asks for. A request depends only on its name, so any process can make it."""

import random
from dataclasses import dataclass
from typing import Any

CHAT, AGENTS, EVALS, ARCHIVE, STORM = "chat", "agents", "evals", "archive", "storm"
EQUALS = AGENTS, EVALS
TENANTS: dict[str, dict[str, object]] = {
    CHAT: {"priority": "high"},
    AGENTS: {"priority": "low"},
    EVALS: {"priority": "low"},
    # One of its prompts is as much work as either of the two above gets in ten seconds.
    ARCHIVE: {"priority": "low", "weight": 4},
    STORM: {"priority": "low", "requests-per-minute": 30},
}
CHATS_PER_SECOND = 15
LONG_PROMPTS_PER_SECOND = 0.25
OPEN_REQUESTS = {AGENTS: 160, EVALS: 60}
STORM_CONNECTIONS = 600

_CHAT_PATH, _COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"
_LONG_PROMPT = 100_000
_WORD_LENGTH = 6
_TEXT = "".join(f" w{n:04}" for n in random.Random(0).choices(range(5000), k=2 * _LONG_PROMPT))
# The simulator spells a parameter's name letter by letter, so these make a call over 150 tokens.
_PARAMETERS = {f"{name}_of_the_file_to_be_written": {"type": "string"} for name in "abc"}
_TOOL = {"name": "write", "parameters": {"type": "object", "properties": _PARAMETERS}}


@dataclass(frozen=True)
class _Kind:
    name: str
    weight: float = 1
    prompt: tuple[int, int] = 200, 2000
    reply: tuple[int, int] = 100, 400
    stream: bool = True
    samples: tuple[int, ...] = (1,)
    calls_tools: bool = False
    gives_up: float = 0.1  # how often its client does
    patience: float = 25  # the longest that such a client waits


_SAMPLES = 2, 4, 8, 16, 16
_LONG = _LONG_PROMPT, _LONG_PROMPT
_KINDS = {
    CHAT: [_Kind("chat", prompt=(50, 500), reply=(20, 60), gives_up=0)],
    AGENTS: [_Kind("tool calls", 3, reply=(600, 600), calls_tools=True), _Kind("stream", 1)],
    EVALS: [
        _Kind("not streamed", 4, stream=False),
        _Kind("samples, not streamed", 1, stream=False, samples=_SAMPLES),
        _Kind("samples", 1, samples=_SAMPLES),
    ],
    ARCHIVE: [
        _Kind("long prompt", 2, _LONG, gives_up=0.25, patience=4),
        _Kind("long prompt, not streamed", 1, _LONG, stream=False, gives_up=0.25, patience=4),
    ],
    STORM: [_Kind("storm", prompt=(300, 300), reply=(50, 50), stream=False, gives_up=0)],
}


@dataclass(frozen=True)
class Ask:
    """One request, and when its client gives up, if it does."""

    kind: str
    path: str
    body: dict[str, Any]
    leaves_after_sending: float | None
    leaves_after_first_token: float | None


def ask(tenant: str, number: int) -> Ask:
    draw = random.Random(f"{tenant} {number}")
    [kind] = draw.choices(_KINDS[tenant], [one.weight for one in _KINDS[tenant]])
    start, size = draw.randrange(_LONG_PROMPT), draw.randint(*kind.prompt)
    text = f"{tenant}-{number}" + _TEXT[_WORD_LENGTH * start : _WORD_LENGTH * (start + size)]
    body: dict[str, Any] = {"max_tokens": draw.randint(*kind.reply), "stream": kind.stream}
    if (samples := draw.choice(kind.samples)) > 1:
        # By its seed we know a sample in the engines' logs, even if the request has been split.
        body |= {"n": samples, "seed": 0}
    if kind.calls_tools:
        body["tools"] = [{"type": "function", "function": _TOOL}]
    if tenant == CHAT or kind.calls_tools or draw.random() < 0.5:
        path, body["messages"] = _CHAT_PATH, [{"role": "user", "content": text}]
    else:
        path, body["prompt"] = _COMPLETIONS_PATH, text
    if draw.random() >= kind.gives_up:
        return Ask(kind.name, path, body, None, None)
    if kind.stream and draw.random() < 0.5:
        return Ask(kind.name, path, body, None, draw.uniform(0, 3))
    return Ask(kind.name, path, body, draw.uniform(0.1, kind.patience), None)


def arrivals(tenant: str, per_second: float, seconds: float) -> dict[int, float]:
    """Return the times of requests that come at random, by their numbers."""
    draw, times = random.Random(tenant), [0.0]
    while (later := times[-1] + draw.expovariate(per_second)) < seconds:
        times.append(later)
    return dict(enumerate(times))
