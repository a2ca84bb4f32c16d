"""Splitting a model's requests among its deployments by weight. No I/O.

A conversation stays where it began, since its prefix is cached there. A request continues one if
it has the same tenant and the same opening as the last request of it, and is longer. So a request
that is merely repeated, as by a load test, is drawn anew.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import xxhash

from proxy_core.api.annotations import without_annotations
from proxy_core.api.prompt import Prompt
from proxy_core.http.body import NULL
from proxy_core.http.decoding import decode_or_none

_MOST_CONVERSATIONS = 2**16
# Steps of this length around a circle spread more evenly than random draws, and have no period.
_GOLDEN_STEP = (math.sqrt(5) - 1) / 2


class _Opening(msgspec.Struct, array_like=True):
    """The parser skips any further messages."""

    first: msgspec.Raw
    second: msgspec.Raw = NULL
    third: msgspec.Raw = NULL


class _Message(msgspec.Struct):
    role: str = ""


_OPENING, _MESSAGE = msgspec.json.Decoder(_Opening), msgspec.json.Decoder(_Message)


class Conversation(NamedTuple):
    key: int  # a hash of its opening
    deployment: str
    size: int  # of its last prompt


class TrafficSplit:
    """Draws a deployment for each request, and remembers those of recent conversations."""

    def __init__(self) -> None:
        self._points: dict[str, float] = {}  # from 0 to 1, by model
        # The deployment, and the size of the last prompt. The least recent comes first.
        self._conversations: OrderedDict[int, tuple[str, int]] = OrderedDict()
        self._listener: Callable[[Conversation, bool], None] | None = None

    def set_listener(self, listener: Callable[[Conversation, bool], None]) -> None:
        """It is told of each of our own draws, and whether the conversation has stayed."""
        self._listener = listener

    def draw(self, weights: Mapping[str, float], model: str, tenant: str, prompt: Prompt) -> str:
        """`weights` are by deployment, and above 0."""
        if (key := _conversation_of(model, tenant, prompt)) is None:
            return self._next(weights, model)
        name, size = self._conversations.get(key, ("", 0))
        if not (stays := name in weights and prompt.size > size):
            name = self._next(weights, model)
        self.note(key, name, prompt.size)
        if self._listener:
            self._listener(Conversation(key, name, prompt.size), stays)
        return name

    def note(self, key: int, deployment: str, size: int) -> None:
        """This or another worker has drawn the deployment for the conversation's latest turn."""
        self._conversations[key] = deployment, size
        self._conversations.move_to_end(key)
        if len(self._conversations) > _MOST_CONVERSATIONS:
            self._conversations.popitem(last=False)

    def latest(self) -> Iterator[Conversation]:
        """The most recent come first."""
        return (Conversation(key, *rest) for key, rest in reversed(self._conversations.items()))

    def take_over(self, conversations: Iterable[Conversation]) -> None:
        """Add the first so many of another worker's `latest`. Our own are more recent."""
        for key, deployment, size in conversations:
            if key not in self._conversations and len(self._conversations) < _MOST_CONVERSATIONS:
                self._conversations[key] = deployment, size
                self._conversations.move_to_end(key, last=False)

    def _next(self, weights: Mapping[str, float], model: str) -> str:
        point = self._points[model] = (self._points.get(model, random.random()) + _GOLDEN_STEP) % 1
        left = point * sum(weights.values())
        for name, weight in weights.items():
            if (left := left - weight) < 0:
                return name
        return name  # rounding has left a little over


def _conversation_of(model: str, tenant: str, prompt: Prompt) -> int | None:
    """Hash the user's first message. A system prompt is shared, and may change between turns."""
    body = prompt.body
    messages = body.raw("messages" if "messages" in body.fields else "input")
    opening = decode_or_none(_OPENING, messages) if prompt.route.generates else None
    for message in msgspec.structs.astuple(opening) if opening else ():
        if (said := decode_or_none(_MESSAGE, message)) and said.role == "user":
            digest = xxhash.xxh3_64(f"{model} {tenant} ".encode())
            for piece in without_annotations(memoryview(message), may_have_header=False):
                digest.update(piece)
            return digest.intdigest()
    return None
