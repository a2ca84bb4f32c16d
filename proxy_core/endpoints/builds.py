"""Which engines can read each other's KV, and how long a context a request needs. No I/O."""

import base64
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import xxhash

from registry.messages import Build

Card = dict[str, Any]  # an entry of /v1/models

# The end of a path tells models apart, and a heartbeat has little room.
_LONGEST_ROOT = 200
# We have no tokenizer, so a prompt may have more tokens than we think.
_MARGIN = 1.25
_MOST_IN_A_HEADER = 8
# Few replies are longer, even with reasoning.
_REPLY_WITHOUT_A_LIMIT = 32768


def roots_of(cards: Iterable[Card]) -> dict[str, str]:
    """Adapters are left out, because their roots say nothing of the KV's layout."""
    models = (card for card in cards if not card.get("parent"))
    return {card["id"]: str(card.get("root") or "")[-_LONGEST_ROOT:] for card in models}


def likeness(one: Build, other: Build) -> tuple[bool, bool]:
    """Say whether their models' roots agree, and their versions. What is unknown agrees."""
    return _agree(one.root, other.root), _agree(one.version, other.version)


def have_same_weights(one: Build, other: Build) -> bool:
    """Equal labels vouch for weights that were loaded from different paths."""
    return one.revision == other.revision and bool(one.revision or _agree(one.root, other.root))


def weights_name(build: Build) -> str:
    return build.revision or build.root


def are_alike(one: Build, other: Build) -> bool:
    return one.revision == other.revision and all(likeness(one, other))


@functools.lru_cache(maxsize=256)
def digest(build: Build) -> bytes:
    """Name a build in a header."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(build)).encode()


def as_header(builds: Sequence[Build]) -> str:
    return base64.b64encode(msgspec.json.encode(builds[:_MOST_IN_A_HEADER])).decode()


def from_header(text: str) -> tuple[Build, ...]:
    try:
        return msgspec.json.decode(base64.b64decode(text), type=tuple[Build, ...])
    except ValueError:
        return ()


def context_needed(estimated_tokens: int, token_limit: float) -> float:
    reply = _REPLY_WITHOUT_A_LIMIT if token_limit == math.inf else token_limit
    return _MARGIN * estimated_tokens + reply


def _agree(one: str, other: str) -> bool:
    return one == other or not (one and other)
