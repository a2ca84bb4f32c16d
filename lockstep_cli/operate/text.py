"""Formats text and numbers for a terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

NAMED = 3
_WIDEST_CELL = 32


def printable(text: str) -> str:
    """Escape control characters, so that a member's name or reason cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def duration(ms: float) -> str:
    if ms >= 120_000:
        return f"{ms / 60_000:.0f} min"
    if ms >= 1000:
        return f"{ms / 1000:.1f} s"
    return f"{ms:.1f} ms" if ms < 10 else f"{ms:.0f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return ", ".join(names[:NAMED]) + more


def table(heads: Sequence[str], rows: list[list[str]], figures: range) -> Iterator[Text]:
    """Pad by hand, because rich's own table takes seconds for a thousand tenants."""
    lines = [heads, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST_CELL) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(widths[at]) if at in figures else cell.ljust(widths[at])
            for at, cell in enumerate(line)
        )
        yield Text("  ".join(["", *cells]).rstrip(), "dim" if line is heads else "")
