"""Grouping a reply into runs of reasoning, text and calls, as messages and responses do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from engine_sim.parsers.delta import CallPiece, Delta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    text: str = ""  # for a call, its arguments
    call_id: str | None = None
    name: str | None = None


Change = tuple[Literal["open", "grow", "close"], Block, str]


class Blocks:
    """Collects deltas into blocks, and reports each block's opening, new text and closing.

    With `holds_text`, text that arrives while a call is open waits until the call closes. With
    `keeps_empty`, a token that adds nothing to the reasoning is reported too.
    """

    def __init__(self, holds_text: bool = False, keeps_empty: bool = False) -> None:
        self.all: list[Block] = []
        self._holds_text, self._keeps_empty = holds_text, keeps_empty
        self._held = ""

    def add(self, delta: Delta | None) -> Iterator[Change]:
        if delta is None:
            return
        pieces = delta.calls
        if pieces and not pieces[0].id:  # the rest of the open call, which precedes any text
            yield from self._add_calls(pieces[:1])
            pieces = pieces[1:]
        if delta.reasoning is not None and (delta.reasoning or self._keeps_empty):
            yield from self._extend("reasoning", delta.reasoning)
        if delta.content and self._holds_text and self.all and self.all[-1].kind == "call":
            self._held += delta.content
        elif delta.content:
            yield from self._extend("text", delta.content)
        yield from self._add_calls(pieces)

    def close(self) -> Iterator[Change]:
        if held := self._held:
            self._held = ""
            yield from self._extend("text", held)
        if self.all:
            yield "close", self.all[-1], ""

    def _add_calls(self, pieces: list[CallPiece]) -> Iterator[Change]:
        for piece in pieces:
            if piece.id:
                yield from self._open("call", piece.id, piece.name)
            if piece.arguments:
                yield from self._extend("call", piece.arguments)

    def _extend(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(kind)
        self.all[-1].text += text
        yield "grow", self.all[-1], text

    def _open(
        self, kind: Kind, call_id: str | None = None, name: str | None = None
    ) -> Iterator[Change]:
        yield from self.close()
        self.all.append(Block(len(self.all), kind, "", call_id, name))
        yield "open", self.all[-1], ""


def blocks_of(*deltas: Delta | None) -> list[Block]:
    blocks = Blocks()
    for delta in deltas:
        list(blocks.add(delta))
    return blocks.all
