"""The state file. A restarted DP proxy needs it because original Ascend ranks register once."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from proxy_core.errors import describe
from registry.address import Address

log = logging.getLogger(__name__)

_VERSION = 1


@dataclass(frozen=True)
class Remembered:
    """What a DP proxy passes on to the next process on its port."""

    ranks: tuple[Address, ...] = ()
    # This is true from the first step until a clean exit. If a new process finds it true, a rank
    # may still be waiting in a step that it announced to the old process.
    stepping: bool = False
    drained: bool = False  # an operator has taken the node out of service


class _StateFile(msgspec.Struct):
    version: int
    ranks: list[str] = []
    stepping: bool = False
    drained: bool = False


class RankStore:
    """Loads and saves the state file. It only logs failures, since a proxy can serve without it."""

    def __init__(self, directory: Path, http_port: int) -> None:
        self._path = directory / f"dp-proxy-{http_port}.json"
        self._saved = Remembered()

    def load(self, ranks_register: bool) -> Remembered:
        try:
            # The file may have been through an editor that adds a byte-order mark.
            state = msgspec.json.decode(self._path.read_text("utf-8-sig"), type=_StateFile)
            if state.version != _VERSION:
                raise ValueError(f"it has version {state.version}, and we read {_VERSION}")
            self._saved = Remembered(
                tuple(map(Address.parse, state.ranks)), state.stepping, state.drained
            )
        except FileNotFoundError:
            if ranks_register:
                log.warning("no state file at %s; waiting for ranks to register", self._path)
        except OSError as error:
            log.warning("cannot read the state file %s: %s", self._path, describe(error))
        except (ValueError, RecursionError) as error:
            log.warning("ignoring the state file %s: %s%s", self._path, error, self._set_aside())
        return self._saved

    def save(self, state: Remembered) -> None:
        if state == self._saved:
            return
        content = _StateFile(_VERSION, list(map(str, state.ranks)), state.stepping, state.drained)
        draft = self._path.with_suffix(".tmp")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(content) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            log.warning(
                "cannot write the state file %s: %s; after a restart, ranks must register again",
                self._path,
                describe(error),
            )
        else:
            self._saved = state

    def _set_aside(self) -> str:
        try:
            return f"; kept as {self._path.replace(self._path.with_suffix('.unreadable')).name}"
        except OSError:
            return ""
