"""CPU per token for each shape of stream, over that of a program loaded at the same time."""

import asyncio

from benchmarks.relay import loads
from benchmarks.relay.report import Rounds, print_table
from benchmarks.relay.shapes import SHAPES, Shape
from benchmarks.relay.subjects import (
    BEHIND_LINK,
    OVER_HTTP,
    OVER_LINK,
    Subject,
    start_all,
    take_reference,
)
from lockstep_cli.local_cluster import LocalCluster

STEP_TIME = 0.02
STREAMS, TOKENS = 200, 500
_WARM_UP_STREAMS, _WARM_UP_TOKENS = 50, 25
_COLUMNS = (OVER_LINK, BEHIND_LINK, OVER_HTTP)
# The programs that are not in those columns are measured on this shape only.
_PLAIN = SHAPES["completions"]


class _Row:
    """The figures of one shape. The reference gets chat instead, if it cannot serve the shape."""

    def __init__(self, shape: Shape, reference: Subject) -> None:
        self.shape = self._reference_shape = shape
        self._reference = reference
        self.cpu, self.ratios = Rounds(), Rounds()

    async def warm_up(self, subjects: list[Subject]) -> None:
        size = _WARM_UP_STREAMS, _WARM_UP_TOKENS
        await asyncio.gather(*(loads.whole_streams(s, *size, self.shape) for s in subjects))
        try:
            await loads.whole_streams(self._reference, *size, self.shape)
        except RuntimeError:
            self._reference_shape = SHAPES["chat"]
            await loads.whole_streams(self._reference, *size, self._reference_shape)

    async def measure(self, subject: Subject) -> None:
        pair = [(subject, self.shape), (self._reference, self._reference_shape)]
        # The subject that starts first gets its tokens first in each of the engine's steps. That
        # affects its cost, so we measure both orders.
        for order in (pair, pair[::-1]):
            first, second = await asyncio.gather(
                *(loads.whole_streams(s, STREAMS, TOKENS, shape) for s, shape in order)
            )
            figures = first | second
            self.cpu.add(figures)
            self.ratios.add({n: us / figures[self._reference.name] for n, us in figures.items()})

    def cells(self) -> list[str]:
        note = "" if self._reference_shape is self.shape else ", on chat: it cannot serve this"
        ratios = (self.ratios.cell(name, 2) for name in _COLUMNS)
        return [self.shape.title, *ratios, self.cpu.cell(self._reference.name) + note]


async def tokens(rounds: int, shapes: list[Shape]) -> None:
    async with LocalCluster() as cluster:
        subjects = (await start_all(cluster, STEP_TIME))[1:]
        reference = take_reference(subjects)
        front_doors = [s for s in subjects if s.meters.keys() & _COLUMNS]
        rows = [_Row(shape, reference) for shape in shapes]
        for row in rows:
            measured = subjects if row.shape is _PLAIN else front_doors
            await row.warm_up(measured)
            for subject in measured * rounds:
                await row.measure(subject)
    print_table(
        f"CPU per token over that of {reference.name}, loaded at the same time: "
        f"{STREAMS} streams of {TOKENS} tokens, 4 KB prompts, 20 ms steps",
        ["Stream", *_COLUMNS, f"{reference.name}, µs"],
        (row.cells() for row in rows),
    )
    for row in rows:
        if row.shape is _PLAIN:
            print_table(
                f"CPU per token of every program: {_PLAIN.title}",
                ["Program", "µs", f"Over {reference.name}"],
                ([n, row.cpu.cell(n), row.ratios.cell(n, 2)] for n in sorted(row.cpu.values)),
            )
