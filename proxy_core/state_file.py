"""A small JSON file, with a version, that a proxy passes on to the next process on its port."""

import contextlib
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
        self.error = ""  # why the latest write failed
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
        """Replace the file whole, or return False. A failure that repeats is logged only once."""
        try:
            replace_whole(self.path, msgspec.json.encode(content) + b"\n")
        except OSError as error:
            if (why := describe(error)) != self.error:
                log.warning("cannot write the state file %s: %s; %s", self.path, why, consequence)
            self.error = why
            return False
        if self.error:
            log.warning("the state file %s is up to date again", self.path)
        self.error = ""
        return True

    def _set_aside(self) -> str:
        try:
            return f"; kept as {self.path.replace(self.path.with_suffix('.unreadable')).name}"
        except OSError:
            return ""


def replace_whole(path: Path, data: bytes) -> None:
    """Even a power cut leaves either the old content or the new. Raises OSError."""
    draft = path.with_suffix(".tmp")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    # Not every file system can sync a directory.
    with contextlib.suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
