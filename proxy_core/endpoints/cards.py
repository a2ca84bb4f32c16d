"""What the entries of /v1/models say about an engine. No I/O."""

import math
from collections.abc import Iterable
from typing import Any

from registry.messages import Build

Card = dict[str, Any]

# The end of a path tells models apart, and a heartbeat has little room.
_LONGEST_ROOT = 200


def longest_context(cards: Iterable[Card]) -> float:
    lengths = (card.get("max_model_len") for card in cards)
    return max((one for one in lengths if isinstance(one, int)), default=math.inf)


def roots_of(cards: Iterable[Card]) -> dict[str, str]:
    """Adapters are left out, because their roots say nothing of the KV's layout."""
    models = (card for card in cards if not card.get("parent"))
    return {card["id"]: str(card.get("root") or "")[-_LONGEST_ROOT:] for card in models}


def builds_for(model: str, builds: frozenset[Build], cards: Iterable[Card]) -> frozenset[Build]:
    """Leave out the builds that are known to be those of the other models."""
    roots = roots_of(cards)
    others = set(roots.values()) - {roots[model]} if model in roots else set()
    return frozenset(one for one in builds if one.root not in others) or builds
