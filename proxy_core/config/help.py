"""How commands and their options are shown to people in `--help`."""

import argparse
import re
import textwrap
from collections.abc import Iterable

from proxy_core.config.options import REQUIRED, Derived, Kind, Option

ADDRESS_HELP = "An ADDRESS is HOST:PORT, [::1]:PORT, or a URL. Use https://HOST:PORT for TLS."
ENGINE_ADDRESS_HELP = f"""\
{ADDRESS_HELP}
An engine's ADDRESS can have a path, as in http://gateway:8000/engines/a.
It can end in options, as in 10.0.0.2:8100,dp=4:
  ,dp=N            N data-parallel ranks are behind this one port
  ,kv=HOST:PORT    the engine's KV side channel, for connectors that need it
  ,revision=LABEL  it hands KV only to or from engines with the same label"""

_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the lines of an introduction, and never breaks a line in the middle of a flag."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


def introduce(parser: argparse.ArgumentParser, usage: str, introduction: str) -> None:
    """Open `--help` with a short usage line, because argparse's own line lists every flag."""
    parser.usage = f"%(prog)s {usage}"
    parser.description = introduction
    parser.formatter_class = _Formatter


def choices(names: Iterable[str]) -> str:
    """The names as a phrase for an option's help: `a`, `b` or `c`."""
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}"


def help_line(option: Option) -> str:
    """The option's text in `--help`, as plain text."""
    notes = ["repeatable"] if option.kind is Kind.REPEATABLE else []
    if option.default is REQUIRED:
        notes.append("required")
    elif isinstance(option.default, Derived):
        notes.append(f"default: {option.default.description}")
    elif option.kind is not Kind.SWITCH and option.default:
        notes.append(f"default: {option.default}")
    line = f"{option.help} ({'; '.join(notes)})" if notes else option.help
    return _LINK.sub(r"\1", line).replace("`", "")
