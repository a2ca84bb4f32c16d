"""The kinds of request whose CPU is measured, and how many of each are sent."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.relay import shapes
from benchmarks.relay.requests import Agent, Indexer, User
from benchmarks.relay.shapes import SHAPES, Shape
from benchmarks.relay.subjects import Routing

SMALL, LARGE = 4_000, 400_000
Asker = User | Agent | Indexer


@dataclass(frozen=True)
class Case:
    """In one round, each of `at_once` clients sends `each` requests, one after another."""

    title: str
    asker: Callable[[random.Random], Asker]
    tokens: int
    at_once: int
    each: int = 1
    routing: Routing = Routing.IN_TURN
    transport: Literal["plain", "tls", "http2"] = "plain"
    is_resumed: bool = False
    router_serves_it: bool = True
    ordinary: "Case | None" = None  # the ordinary chat to compare it with
    on_sglang: bool = False  # and compared with the same on vLLM
    is_per_token: bool = False  # its microseconds are shown for a token, not for the request


def _users(shape: Shape, size: int, **fields: object) -> Callable[[random.Random], User]:
    return lambda rng: User(shape, size, rng, **fields)


def _unusual(name: str, size: int, ordinary: Case) -> dict[str, Case]:
    def like_chat(title: str, shape: Shape = SHAPES["chat"]) -> Case:
        asker = _users(shape, size)
        return replace(ordinary, title=f"{title}, {name}", asker=asker, ordinary=ordinary)

    resumed, choices, ids = (
        like_chat(shape.title, shape) for shape in (shapes.EVICTED, shapes.CHOICES, shapes.WITH_IDS)
    )
    return {
        f"resumed-{name}": replace(resumed, is_resumed=True, router_serves_it=False),
        f"choices-{name}": choices,
        f"ids-{name}": ids,
        f"tls-{name}": replace(like_chat("TLS"), transport="tls", router_serves_it=False),
        f"http2-{name}": replace(
            like_chat("HTTP/2 over TLS"), transport="http2", router_serves_it=False
        ),
        f"embeddings-{name}": Case(
            f"Embeddings, {name}",
            lambda rng: Indexer(size, rng),
            tokens=0,
            at_once=8,
            each=150 if size == SMALL else 20,
            routing=Routing.ONE_LEG,
        ),
    }


_CHAT = SHAPES["chat"]
HEADLINE = {
    "short": Case("4 KB prompt, two tokens, streamed", _users(_CHAT, SMALL), 2, 8, each=75),
    "whole": Case(
        "4 KB prompt, 300 tokens, not streamed", _users(_CHAT, SMALL, stream=False), 300, 8, 150
    ),
    "chat": Case("Chat: 4 KB prompt, 300 tokens streamed", _users(_CHAT, SMALL), 300, 150),
    "agent": Case(
        "Agent: 400 KB with tools, 250 tokens streamed",
        lambda rng: Agent(LARGE, rng),
        tokens=250,
        at_once=24,
        routing=Routing.BY_CACHE,
    ),
}
UNUSUAL = {
    **_unusual("small", SMALL, Case("", _users(_CHAT, SMALL), tokens=8, at_once=16, each=12)),
    **_unusual("large", LARGE, Case("", _users(_CHAT, LARGE), tokens=200, at_once=16)),
}
# On these routes the front door writes every event itself.
TRANSLATED = {
    f"{name}-{size}": replace(
        chat,
        title=f"{SHAPES[name].title}, {chat.title}",
        asker=_users(SHAPES[name], prompt),
        ordinary=chat,
    )
    for name in ("messages", "responses")
    for size, prompt, chat in (
        ("long", SMALL, Case("1,000 tokens", _users(_CHAT, SMALL), tokens=1000, at_once=100)),
        ("small", SMALL, Case("small", _users(_CHAT, SMALL), tokens=8, at_once=16, each=12)),
        ("large", LARGE, Case("large", _users(_CHAT, LARGE), tokens=200, at_once=16)),
    )
}
BY_SHAPE = {
    f"shape-{name}": Case(shape.title, _users(shape, SMALL), tokens=200, at_once=100)
    for name, shape in SHAPES.items()
}


def _brief(title: str, shape: str, size: int, each: int) -> Case:
    return Case(f"{title}, two tokens", _users(SHAPES[shape], size), 2, at_once=8, each=each)


def _long(title: str, shape: str) -> Case:
    return Case(f"A token of {title}", _users(SHAPES[shape], SMALL), 400, 100, is_per_token=True)


ON_SGLANG = {
    f"sglang-{name}": replace(case, on_sglang=True)
    for name, case in {
        "chat-small": _brief("Chat, 4 KB", "chat", SMALL, each=50),
        "completion-small": _brief("Completion, 4 KB", "completions", SMALL, each=50),
        "messages-small": _brief("`/v1/messages`, 4 KB", "messages", SMALL, each=50),
        "whole": replace(HEADLINE["whole"], title="Chat, 4 KB, 300 tokens, not streamed", each=75),
        "chat-large": _brief("Chat, 400 KB", "chat", LARGE, each=15),
        "completion-large": _brief("Completion, 400 KB", "completions", LARGE, each=15),
        # With `auto`, vLLM's decoders would prefill for themselves, which SGLang's cannot.
        "agent": replace(HEADLINE["agent"], routing=Routing.IN_TURN),
        "chat-long": _long("a chat", "chat"),
        "completion-long": _long("a completion", "completions"),
        "messages-long": _long("`/v1/messages`", "messages"),
        "usage-long": _long("a chat with `continuous_usage_stats`", "usage"),
    }.items()
}
CASES = HEADLINE | UNUSUAL | TRANSLATED | BY_SHAPE | ON_SGLANG
