"""A small JSON file, with a version, that a proxy passes on to the next process on its port."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from proxy_core.errors import describe

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: int


class StateFile:
    """It only logs its failures, because a proxy can serve without it."""

    def __init__(self, path: Path, version: int) -> None:
        self.path = path
        self._version = version

    def load(self, decode: Callable[[str], T]) -> T | None:
        """Return None if there is no file that `decode` can read. That raises ValueError."""
        try:
            # The file may have been through an editor that adds a byte-order mark.
            text = self.path.read_text("utf-8-sig")
            if (version := msgspec.json.decode(text, type=_Versioned).version) != self._version:
                raise ValueError(f"it has version {version}, and we read {self._version}")
            return decode(text)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("cannot read the state file %s: %s", self.path, describe(error))
        except (ValueError, RecursionError) as error:
            log.warning("ignoring the state file %s: %s%s", self.path, error, self._set_aside())
        return None

    def save(self, content: object, consequence: str) -> bool:
        """Replace the file whole. If that fails, log the consequence and return False."""
        draft = self.path.with_suffix(".tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(content) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        except OSError as error:
            why = describe(error)
            log.warning("cannot write the state file %s: %s; %s", self.path, why, consequence)
            return False
        return True

    def _set_aside(self) -> str:
        try:
            return f"; kept as {self.path.replace(self.path.with_suffix('.unreadable')).name}"
        except OSError:
            return ""
