"""Returning to the system the memory that resumed streams have left.

A stream's token ids move to a slightly larger buffer at each resume. The hole that they leave in
glibc's heap is too small for the next such stream's, so the process would grow by all of them.
"""

from proxy_core.server.memory import return_freed_memory

_WORTH_RETURNING = 8 * 2**20


class _Heap:
    def __init__(self) -> None:
        self._freed = 0

    def note_freed(self, size: int) -> None:
        self._freed += size
        if self._freed >= _WORTH_RETURNING:
            self._freed = 0
            return_freed_memory()


HEAP = _Heap()
