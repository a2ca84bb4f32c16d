"""Counting a reply's reasoning tokens over all its legs. Each engine sees only its own leg."""

import contextlib
from collections.abc import Iterable

from pd_proxy.resume import delimiters
from pd_proxy.resume.plan import first_true
from pd_proxy.resume.tokenizer import NoText, Tokenizer
from proxy_core.api.notes import Kind, Note


class ReasoningCount:
    """Counts the ids between the opening and the closing delimiter, as vLLM does."""

    def __init__(self, notes: Iterable[Note], stops: list[str], tokenizer: Tokenizer) -> None:
        # With stop strings, the closing delimiter's id can be this far ahead of the text shown.
        self._lag = max(map(len, stops), default=0)
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._shown_to = 0  # the ids up to the last that showed reasoning
        self._ended_by: int | None = None  # and up to the first that showed something else
        self._start: int | None = None
        self._end: int | None = None
        self._starts_silently = False
        self.add(notes)

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._starts_silently |= not self._ids and note.kind is Kind.NOTHING
            self._ids += note.ids or ()
            if self._ended_by is None and note.kind is Kind.REASONING:
                self._shown_to = max(1, len(self._ids))
            elif self._ended_by is None and self._shown_to and note.kind is not Kind.NOTHING:
                self._ended_by = len(self._ids)

    async def count(self) -> int | None:
        """Return None if the reply has shown no reasoning."""
        if not self._shown_to:
            return None
        if self._start is None:
            self._start = int(self._starts_silently)
            with contextlib.suppress(NoText):
                first = await self._tokenizer.text(self._ids[:1])
                self._start = int(bool(delimiters.WHOLE.fullmatch(first)))
        end = self._end or await self._find_end()
        if self._ended_by is not None:
            self._end = end
        return max(0, end - self._start)

    async def _find_end(self) -> int:
        ids, last = self._ids, self._ended_by or len(self._ids)
        if last == self._shown_to and self._ended_by is None:
            return last
        # What the client has seen is no delimiter, however much it looks like one.
        first = max(0, self._shown_to - 1 - self._lag)

        async def has_delimiter(end: int) -> bool:
            return bool(
                delimiters.END_OF_REASONING.search(await self._tokenizer.text(ids[first:end]))
            )

        with contextlib.suppress(NoText):
            if await has_delimiter(last):
                return await first_true(first + 1, last, has_delimiter) - 1
            if self._ended_by is None:
                return last
        return self._shown_to
