"""Keeping the KV of one set of weights from all others. No I/O.

A KV store outlasts its engines, and finds KV by the prompt and its salt alone. So both legs
get a salt that names the weights. It is random from each start of the service, because we cannot
know what changed while no process was there.
"""

import hashlib
import secrets
from typing import NamedTuple

import msgspec

from pd_proxy.kv.continuity import Continuity
from pd_proxy.kv.weights_record import WeightsRecord


class Weights(NamedTuple):
    """One set of weights, as far as we can tell them apart."""

    name: str  # a revision label, or else a model root
    changes: int  # how often the engines have been paused, and so may have got new ones
    halts: str = ""  # with several workers, stands for the pauses that their probes have shown
    private_name: str = ""  # from a worker that may have missed a pause

    def __str__(self) -> str:
        return f"{self.changes}{self.halts and '+'}{self.halts}{self.private_name} {self.name}"


class WeightsSalt:
    """One deployment's secret."""

    # With several workers.
    _record: WeightsRecord | None = None
    continuity: Continuity | None = None

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)
        self._first: Weights | None = None
        self._have_differed = False

    def share(self, record: WeightsRecord, continuity: Continuity) -> None:
        self._record, self.continuity = record, continuity

    def weights(self, name: str, pauses: int, halts_seen: int | None) -> Weights:
        """`halts_seen` is None if only the pauses that a front door has ordered are to count."""
        if not (self._record and self.continuity):
            return Weights(name, pauses + (halts_seen or 0))
        if halts_seen is None:
            return Weights(name, pauses, "", self.continuity.private_name)
        self._record.note_halts(halts_seen)
        self._record.note_name(name)
        return Weights(name, pauses, self._record.halts, self.continuity.private_name)

    def has_met_others(self, weights: Weights) -> bool:
        """Say whether the engines may have had other weights than these."""
        if self._record:
            has_halted = weights.changes or weights.halts or weights.private_name
            return bool(has_halted) or len(self._record.names) > 1
        self._first = self._first or weights
        self._have_differed |= weights != self._first
        return self._have_differed or weights.changes > 0

    def salt_for(self, given: msgspec.Raw, weights: Weights) -> str:
        secret = (self._record and self._record.secret) or self._secret
        digest = hashlib.blake2s(f"{weights}\0".encode(), key=secret)
        digest.update(given)
        return digest.hexdigest()
