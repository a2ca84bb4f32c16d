"""Writing to a disk from a thread, so that a slow or hung disk delays no request."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from registry import clock

# A burst of writes goes out at once. Under steady load they keep this far apart, so that each
# takes the changes of many requests. Each costs about a tenth of a short request's CPU.
_BURST, _SPACING = 32, 0.025
_RETRY = 0.25
_LAST_WRITE_SECONDS = 5.0


class WriteBehind:
    """Calls `write` as soon as it is woken, and again and again until that returns True."""

    def __init__(self, name: str, write: Callable[[], bool]) -> None:
        self._write = write
        self._woken = threading.Event()
        self._is_over = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def finish(self) -> bool:
        """Have it write once more, and end. Return False if the disk hangs."""
        self._is_over = True
        self._woken.set()
        self._thread.join(_LAST_WRITE_SECONDS)
        return not self._thread.is_alive()

    def _run(self) -> None:
        is_done, due = True, 0.0
        while True:
            self._woken.wait(None if is_done else _RETRY)
            self._woken.clear()
            is_last = self._is_over
            is_done = self._write()
            if is_last:
                return
            now = clock.now()
            if (due := max(due + _SPACING, now - _BURST * _SPACING)) > now:
                time.sleep(due - now)


def append_whole(path: Path, data: bytes, only_at: int | None = None) -> bool:
    """Append all of the data to a file that only we write, or none of it. Raises OSError.

    Return False, and write nothing, if its size is not `only_at`.
    """
    try:
        file = os.open(path, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        size, rest = os.lseek(file, 0, os.SEEK_END), memoryview(data)
        if only_at not in (None, size):
            return False
        try:
            while rest:
                rest = rest[os.write(file, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(file, size)
            raise
    finally:
        os.close(file)
    return True
