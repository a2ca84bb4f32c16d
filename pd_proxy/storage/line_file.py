"""Appending JSON lines to a file, without ever delaying a request."""

import contextlib
import logging
import os
import sys
from collections import deque
from pathlib import Path
from typing import Protocol, Self

import msgspec

from pd_proxy.storage.write_behind import WriteBehind, append_whole
from proxy_core.errors import StartupError, describe
from proxy_core.status import UsageLogStatus
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

_MOST_BYTES_KEPT = 2**27
_LINES_PER_WRITE = 4096


class Lines(Protocol):
    """A file of JSON lines, which this process or its supervisor writes."""

    def add(self, fields: object) -> None: ...

    def status(self) -> UsageLogStatus: ...


def encode_line(fields: object) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


class LineFile:
    """A thread writes each line at once. Those that it cannot write wait until it can.

    They wait in memory, with a copy in a spare file, from which the next process takes them over.
    The file is opened anew for each write, so a rotation needs no signal.
    """

    def __init__(self, path: Path, flag: str, spare: Path) -> None:
        self.faults = ThrottledCounter(log, "write", "dropped")
        self.error = ""  # why the latest write failed
        self._path, self._flag, self._spare = path, flag, spare
        # Each of these is changed by one thread only.
        self._added_bytes = self._written_bytes = 0
        self._lines: deque[bytes] = deque()
        self._copied = 0  # the spare file has exactly so many of the first lines

    def __enter__(self) -> Self:
        try:
            os.close(self._open())
        except OSError as error:
            raise StartupError(f"{self._flag} {self._path}: {describe(error)}") from None
        self._take_over()
        self._writer = WriteBehind(self._flag, self._write)
        self._writer.wake()
        return self

    def __exit__(self, *_: object) -> None:
        """Raises StartupError unless every line is in the file, so that the exit status says so."""
        if not self._writer.finish():
            self.error = "its disk does not answer"
            # The spare file's disk may hang too.
            WriteBehind(self._flag, self._copy_to_spare).finish()
        faults = []
        if count := len(self._lines):
            faults.append(f"{count} lines could not be written ({self.error}), {self._rescue()}")
        if dropped := self.faults.counts["dropped"]:
            faults.append(f"{dropped} lines were dropped, because too many were waiting")
        if faults:
            message = f"{self._flag} {self._path}: {'; '.join(faults)}"
            # The other file's error may take the place of this one.
            log.warning("%s", message)
            raise StartupError(message)

    def status(self) -> UsageLogStatus:
        return UsageLogStatus(len(self._lines), self.faults.counts["dropped"], self.error)

    def add(self, fields: object) -> None:
        self.add_encoded(encode_line(fields))

    def add_encoded(self, line: bytes) -> None:
        if self._added_bytes - self._written_bytes < _MOST_BYTES_KEPT:
            self._lines.append(line)
            self._added_bytes += len(line)
            self._writer.wake()
        else:
            self.faults.add("dropped", f"too many lines wait for {self._path}, so one is dropped")

    def _take_over(self) -> None:
        with contextlib.suppress(OSError):
            # A kill may have torn the last line.
            *whole, torn = self._spare.read_bytes().split(b"\n")
            self._lines.extend(line + b"\n" for line in whole)
            self._added_bytes, self._copied = sum(map(len, self._lines)), len(whole)
            if torn:
                os.truncate(self._spare, self._added_bytes)
            if whole:
                log.warning("moving %d lines from %s to %s", len(whole), self._spare, self._path)

    def _rescue(self) -> str:
        """Print the lines that not even the spare file has taken. Say where all of them are."""
        rest = list(self._lines)[self._copied :]
        places = []
        if self._copied:
            places.append(f"in {self._spare}, for the next start on this port to append")
        if rest:
            print(b"".join(rest).decode(errors="replace"), end="", file=sys.stderr, flush=True)
            places.append("printed above")
        return f"and are {', or else '.join(places)}"

    def _write(self) -> bool:
        written_before = self._written_bytes
        try:
            # Lines that come meanwhile wait for the next round, so that they share one write.
            for _ in range(0, len(self._lines), _LINES_PER_WRITE):
                self._write_some()
            self.error = ""
        except OSError as error:
            self.error = describe(error)
            why = f"cannot write to {self._path}: {self.error}; its lines are kept"
            self.faults.add("write", why)
        if self._copied and self._written_bytes > written_before:
            self._copied = 0
            with contextlib.suppress(OSError):
                self._spare.unlink()
        if self.error:
            self._copy_to_spare()
        return not self.error

    def _copy_to_spare(self) -> bool:
        count = len(self._lines)
        with contextlib.suppress(OSError):
            while self._copied < count:
                some = range(self._copied, min(count, self._copied + _LINES_PER_WRITE))
                append_whole(self._spare, b"".join([self._lines[at] for at in some]))
                self._copied = some.stop
        return self._copied == count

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
