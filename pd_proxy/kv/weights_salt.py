"""Keeping the KV of one set of weights from all others. This is agreed state. No I/O.

A KV store outlasts its engines, and finds KV by the prompt and its salt alone. So both legs
get a salt that names the weights. It is random from each start, because we cannot know what changed
while this process was not there.
"""

import hashlib
import secrets
from typing import NamedTuple

import msgspec


class Weights(NamedTuple):
    """One set of weights, as far as we can tell them apart."""

    name: str  # a revision label, or else a model root
    changes: int  # how often the engines have been paused, and so may have got new ones

    def __str__(self) -> str:
        return f"{self.changes} {self.name}"


class WeightsSalt:
    """One deployment's secret."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)
        self._first: Weights | None = None
        self._have_differed = False

    def has_met_others(self, weights: Weights) -> bool:
        """Say whether the engines may have had other weights than these."""
        self._first = self._first or weights
        self._have_differed |= weights != self._first
        return self._have_differed or weights.changes > 0

    def salt_for(self, given: msgspec.Raw, weights: Weights) -> str:
        digest = hashlib.blake2s(f"{weights}\0".encode(), key=self._secret)
        digest.update(given)
        return digest.hexdigest()
