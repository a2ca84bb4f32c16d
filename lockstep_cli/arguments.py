"""Declaring a subcommand's flags."""

import argparse
from collections.abc import Callable
from typing import Any

from proxy_core.config.flags import explained

Add = Callable[[str, Callable[[str], Any], str | None, str], None]


def adder(parser: argparse._ActionsContainer) -> Add:
    def add(flag: str, convert: Callable[[str], Any], default: str | None, purpose: str) -> None:
        purpose += " (default: %(default)s)" if default else ""
        parser.add_argument(flag, type=explained(convert), default=default, help=purpose)

    return add
