"""The state file. A restarted DP proxy needs it because original Ascend ranks register once."""

import logging
import os
from pathlib import Path

import msgspec

from proxy_core.state_file import StateFile
from registry.address import Address

log = logging.getLogger(__name__)

_VERSION = 1


class Remembered(msgspec.Struct, frozen=True):
    """What a DP proxy passes on to the next process on its port."""

    ranks: tuple[Address, ...] = ()
    # This is true from the first step until a clean exit. If a new process finds it true, a rank
    # may still be waiting in a step that it announced to the old process.
    stepping: bool = False
    drained: bool = False  # an operator has taken the node out of service
    drained_ranks: frozenset[Address] = frozenset()  # or some of its independent ranks


class _StateFile(msgspec.Struct):
    version: int
    ranks: list[str] = []
    stepping: bool = False
    drained: bool = False
    drained_ranks: list[str] | msgspec.UnsetType = msgspec.UNSET


class RankStore:
    """Loads and saves what a DP proxy remembers."""

    def __init__(self, directory: Path, http_port: int) -> None:
        self._file = StateFile(directory / f"dp-proxy-{http_port}.json", _VERSION)
        self._saved = Remembered()

    @property
    def error(self) -> str:
        """Why the file is out of date, if it is."""
        return self._file.error

    def load(self, ranks_register: bool) -> Remembered:
        if ranks_register and not os.path.exists(self._file.path):
            log.warning("no state file at %s; waiting for ranks to register", self._file.path)
        self._saved = self._file.load(_decode) or self._saved
        return self._saved

    def save(self, state: Remembered) -> None:
        if state == self._saved and not self.error:
            return
        ranks, drained_ranks = list(map(str, state.ranks)), sorted(map(str, state.drained_ranks))
        content = _StateFile(
            _VERSION, ranks, state.stepping, state.drained, drained_ranks or msgspec.UNSET
        )
        if self._file.save(content, "until it can, a restart would forget ranks and drains"):
            self._saved = state


def _decode(text: str) -> Remembered:
    state = msgspec.json.decode(text, type=_StateFile)
    drained_ranks = frozenset(map(Address.parse, state.drained_ranks or ()))
    ranks = tuple(map(Address.parse, state.ranks))
    return Remembered(ranks, state.stepping, state.drained, drained_ranks)
