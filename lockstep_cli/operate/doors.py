"""Draws the front doors that act as one as a table. No I/O."""

from collections.abc import Iterator

from rich.text import Text

from lockstep_cli.operate.text import printable, some, table
from proxy_core.status import DoorStatus, PdStatus

# pd_proxy/report/page.html folds them in the same way, and uses the same words.
_MOST_DOORS = 12
_HEADS = ("name", "state", "workers", "open", "requests/s", "settings that differ")


def draw_doors(status: PdStatus, everything: bool) -> Iterator[Text]:
    doors, note = status.doors, f"  {len(status.doors):,}; all figures are their sums"
    if store := status.store:
        state = "reachable" if store.reachable else "out of reach"
        note += f"; store {printable(store.url)}, {state}"
    yield Text.assemble(("Front doors", "bold"), (note, "dim"))
    shown = [door for door in doors if everything or len(doors) <= _MOST_DOORS or _stands_out(door)]
    yield from table(_HEADS, [_row(door) for door in shown], figures=range(2, 5))
    if rest := len(doors) - len(shown):
        yield Text(f"  {rest:,} more, all up; --all shows them", "dim")


def _stands_out(door: DoorStatus) -> bool:
    return door.this or door.draining or door.answered < door.workers or bool(door.differs)


def _row(door: DoorStatus) -> list[str]:
    name, workers = door.name + " (this one)" * door.this, str(door.workers)
    if not door.answered:
        return [name, "lost" if door.lost else "no answer", workers, "-", "-", "-"]
    return [
        name,
        "draining" if door.draining else "up",
        workers if door.answered == door.workers else f"{door.answered} of {workers}",
        f"{door.in_flight:,}",
        f"{door.requests_per_second:,.1f}",
        some(door.differs) or "-",
    ]
