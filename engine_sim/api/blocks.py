"""Grouping a reply into runs of reasoning, text and calls, as messages and responses do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from engine_sim.parsers.delta import Delta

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
    """Collects deltas into blocks, and reports each block's opening, new text and closing."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, delta: Delta | None) -> Iterator[Change]:
        if delta is None:
            return
        if delta.reasoning:
            yield from self._extend("reasoning", delta.reasoning)
        if delta.content:
            yield from self._extend("text", delta.content)
        for piece in delta.calls:
            if piece.id:
                yield from self._open(Block(len(self.all), "call", "", piece.id, piece.name))
            if piece.arguments:
                yield from self._extend("call", piece.arguments)

    def close(self) -> Iterator[Change]:
        if self.all:
            yield "close", self.all[-1], ""

    def _extend(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(Block(len(self.all), kind))
        self.all[-1].text += text
        yield "grow", self.all[-1], text

    def _open(self, block: Block) -> Iterator[Change]:
        yield from self.close()
        self.all.append(block)
        yield "open", block, ""


def blocks_of(*deltas: Delta | None) -> list[Block]:
    blocks = Blocks()
    for delta in deltas:
        list(blocks.add(delta))
    return blocks.all
