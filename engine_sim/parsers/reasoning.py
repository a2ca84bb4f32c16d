"""Separating reasoning from the text that follows it."""

from enum import Enum, auto

from engine_sim.parsers.marks import split_at
from engine_sim.vocabulary import END_THINK, THINK, TURN

_OPEN, _CLOSE = "<think>", "</think>"


class Phase(Enum):
    BEFORE = auto()
    INSIDE = auto()
    AFTER = auto()


def phase_after(tokens: list[int], otherwise: Phase = Phase.BEFORE) -> Phase:
    phases = {TURN: Phase.BEFORE, THINK: Phase.INSIDE, END_THINK: Phase.AFTER}
    return next((phases[token] for token in reversed(tokens) if token in phases), otherwise)


class ByIds:
    """Changes phase when a mark's id arrives, as vLLM's `deepseek_r1` parser does.

    It assumes that the mark's text comes with the id. If a stop string delays the text, some
    reasoning is lost and the end of each mark leaks.
    """

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def split(self, text: str, tokens: list[int], finished: bool) -> tuple[str | None, str]:
        if self._phase is Phase.AFTER:
            return None, text
        self._phase = phase_after(tokens, self._phase)
        if tokens in ([THINK], [END_THINK]):
            return None, ""
        if self._phase is Phase.AFTER:
            end = text.find(_CLOSE)
            return text[:end], text[end + len(_CLOSE) :]
        return (text, "") if self._phase is Phase.INSIDE else (None, text)


class ByText:
    """Changes phase when a mark's text arrives, however late that is.

    With `trims`, it holds back white space at the end of the reasoning, and drops it at the
    closing mark. With `needs_a_mark`, it shows nothing until it has seen a mark.
    """

    def __init__(self, phase: Phase, trims: bool, needs_a_mark: bool) -> None:
        self._phase = phase
        self._trims = trims
        self._needs_a_mark = needs_a_mark
        self._held = ""

    def split(self, text: str, tokens: list[int], finished: bool) -> tuple[str | None, str]:
        text, self._held = self._held + text, ""
        if self._phase is Phase.BEFORE:
            text = self._open(text, finished)
        if self._phase is not Phase.INSIDE:
            return None, text
        reasoning, is_closed, rest = split_at(text, _CLOSE, finished)
        shown = reasoning.rstrip() if self._trims else reasoning
        if is_closed:
            self._phase = Phase.AFTER
            return shown or None, rest
        self._held = reasoning[len(shown) :] + rest
        return shown or None, ""

    def _open(self, text: str, finished: bool) -> str:
        if text.startswith(_OPEN):
            self._phase = Phase.INSIDE
            return text.removeprefix(_OPEN)
        if self._needs_a_mark and _CLOSE in text:
            self._phase = Phase.AFTER
            return text.partition(_CLOSE)[2]
        if self._needs_a_mark or (_OPEN.startswith(text) and not finished):
            self._held = text
            return ""
        self._phase = Phase.AFTER
        return text
