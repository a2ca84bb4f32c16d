"""Appending JSON lines to a file, without ever holding a request up."""

import contextlib
import logging
import os
import threading
from collections import deque
from pathlib import Path
from typing import Self

import msgspec

from proxy_core.errors import StartupError, describe
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

_INTERVAL = 0.25
_MOST_BYTES_KEPT = 2**27
_LINES_PER_WRITE = 4096
_LAST_WRITE_SECONDS = 5.0


class LineFile:
    """A thread writes the lines. Those that it cannot write wait in memory until it can.

    It opens the file anew for each write, so a rotation needs no signal.
    """

    def __init__(self, path: Path, flag: str) -> None:
        self.faults = ThrottledCounter(log, "write", "dropped")
        self.error = ""  # why the latest write failed
        self._path, self._flag = path, flag
        # Each of these is changed by one thread only.
        self._added_bytes = self._written_bytes = 0
        self._lines: deque[bytes] = deque()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name=flag, daemon=True)

    def __len__(self) -> int:
        """The lines that have not been written yet."""
        return len(self._lines)

    def __enter__(self) -> Self:
        try:
            os.close(self._open())
        except OSError as error:
            raise StartupError(f"{self._flag} {self._path}: {describe(error)}") from None
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join(_LAST_WRITE_SECONDS)
        if self._lines:
            log.warning("%d lines were never written to %s", len(self._lines), self._path)

    def add(self, fields: dict[str, object]) -> None:
        if self._added_bytes - self._written_bytes < _MOST_BYTES_KEPT:
            self._lines.append(line := msgspec.json.encode(fields) + b"\n")
            self._added_bytes += len(line)
        else:
            self.faults.add("dropped", f"too many lines wait for {self._path}, so one is dropped")

    def _run(self) -> None:
        is_over = False
        while not is_over:
            is_over = self._is_over.wait(_INTERVAL)
            try:
                while self._lines:
                    self._write_some()
                    self.error = ""
            except OSError as error:
                self.error = describe(error)
                why = f"cannot write to {self._path}: {self.error}; its lines are kept"
                self.faults.add("write", why)

    def _open(self) -> int:
        # A pipe that no one reads must not block us for good.
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)

    def _write_some(self) -> None:
        # Only this thread takes lines out, so the first ones stay where they are.
        count = min(len(self._lines), _LINES_PER_WRITE)
        data, file = b"".join([self._lines[at] for at in range(count)]), self._open()
        try:
            written = os.write(file, data)
            for _ in range(data.count(b"\n", 0, written)):
                self._written_bytes += len(self._lines.popleft())
            if torn := written - (data.rfind(b"\n", 0, written) + 1):
                self._mend(file, torn)
                raise OSError("only a part could be written")
        finally:
            os.close(file)

    def _mend(self, file: int, torn: int) -> None:
        """The first `torn` bytes of the next line are out. Take them back, or else go on there."""
        with contextlib.suppress(OSError):
            os.ftruncate(file, os.fstat(file).st_size - torn)
            return
        self._lines[0] = self._lines[0][torn:]
        self._written_bytes += torn
