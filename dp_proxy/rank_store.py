"""The ranks that registered, on disk. They will not register again if we restart."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from proxy_core.errors import describe
from registry.address import Address

log = logging.getLogger(__name__)

_VERSION = 1


class _StateFile(msgspec.Struct):
    version: int
    ranks: list[str] = []


class RankStore:
    """Never raises: a proxy that cannot remember can still serve."""

    def __init__(self, directory: Path, http_port: int) -> None:
        self._path = directory / f"dp-proxy-{http_port}.json"
        self._saved: list[Address] = []

    def load(self) -> list[Address]:
        try:
            # The file may have been through an editor that adds a byte-order mark.
            state = msgspec.json.decode(self._path.read_text("utf-8-sig"), type=_StateFile)
            if state.version != _VERSION:
                raise ValueError(f"it has version {state.version}, and we read {_VERSION}")
            self._saved = [Address.parse(rank) for rank in state.ranks]
        except FileNotFoundError:
            log.warning("no state file at %s; waiting for ranks to register", self._path)
        except OSError as error:
            log.warning("cannot read the state file %s: %s", self._path, describe(error))
        except (ValueError, RecursionError) as error:
            log.warning("ignoring the state file %s: %s%s", self._path, error, self._set_aside())
        return list(self._saved)

    def save(self, ranks: Sequence[Address]) -> None:
        if set(ranks) == set(self._saved):
            return
        draft = self._path.with_suffix(".tmp")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(_StateFile(_VERSION, list(map(str, ranks)))) + b"\n")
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
            self._saved = list(ranks)

    def _set_aside(self) -> str:
        try:
            return f"; kept as {self._path.replace(self._path.with_suffix('.unreadable')).name}"
        except OSError:
            return ""
