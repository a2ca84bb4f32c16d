"""Declaring the flags of a subcommand that reads no environment variables."""

import argparse
from collections.abc import Callable
from typing import Any

from proxy_core.config.flags import explained

Add = Callable[[str, Callable[[str], Any], str | None, str, str], None]


def adder(group: argparse._ActionsContainer) -> Add:
    """A function that adds a flag to `group`. A default is spelled as on the command line."""

    def add(
        flag: str, convert: Callable[[str], Any], default: str | None, metavar: str, help: str
    ) -> None:
        help += " (default: %(default)s)" if default else ""
        group.add_argument(
            flag, type=explained(convert), default=default, metavar=metavar, help=help
        )

    return add
