"""Who uses each of the clients' keys. A key is shown only as its label. No I/O."""

import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Self

from proxy_core.status import KeyStatus
from registry import clock

DEFAULT_TENANT = "default"
# A label lets its reader test guesses at the key, so each guess is made to cost about 10 ms. A long
# key takes a sixteenth of that, or a front door with thousands of them would be slow to start.
_COST, _COST_IF_LONG, _LONG = 2**12, 2**8, 32


class LabelledKey(str):
    """A key whose label an operator has given. It compares as the key alone does."""

    label: str

    def __new__(cls, key: str, label: str = "") -> Self:
        self = super().__new__(cls, key)
        self.label = label
        return self


def label_of(key: str) -> str:
    return key.label if isinstance(key, LabelledKey) else _fingerprint(key)


@functools.cache
def _fingerprint(key: str) -> str:
    """The salt is fixed, so that every proxy shows the same label."""
    cost = _COST if len(key) < _LONG else _COST_IF_LONG
    return hashlib.scrypt(key.encode(), salt=b"lockstep key label", n=cost, r=8, p=1, dklen=4).hex()


class KeyUse:
    """One key's tenant and label, and the requests that have come with it."""

    def __init__(self, tenant: str, label: str) -> None:
        self.tenant, self.label = tenant, label
        self.requests, self.last_at = 0, -math.inf

    def note_request(self) -> Self:
        self.requests += 1
        self.last_at = clock.now()
        return self


NO_KEY = KeyUse(DEFAULT_TENANT, "")  # where none is asked for


class KeyUses:
    """The keys that are valid now. A reload keeps the counts of those that stay."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, str], KeyUse] = {}

    def configure(self, tenants_by_key: Mapping[str, str]) -> dict[str, KeyUse]:
        """Return the uses by key."""
        names = {key: (tenant, label_of(key)) for key, tenant in tenants_by_key.items()}
        self._uses = {name: self._uses.get(name) or KeyUse(*name) for name in names.values()}
        return {key: self._uses[name] for key, name in names.items()}

    def status(self, now: float) -> list[KeyStatus]:
        return [
            KeyStatus(
                one.tenant,
                one.label,
                one.requests,
                round(now - one.last_at, 1) if one.requests else None,
            )
            for one in self._uses.values()
        ]
