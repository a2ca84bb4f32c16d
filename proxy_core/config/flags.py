"""Reading options from the command line and the environment, with one-line errors."""

import argparse
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NoReturn, TypeVar

from proxy_core.config.help import help_line, introduce
from proxy_core.config.options import Group, Kind, Option, flag_of
from proxy_core.endpoints.spec import OPTION

T = TypeVar("T")

# A comma separates addresses, except before an address's own options, as in `host:80,dp=4`.
_LIST_SEPARATOR = re.compile(rf"\s+|,(?!{OPTION})")


class OneLineParser(argparse.ArgumentParser):
    """A parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


@dataclass(frozen=True)
class Flags:
    """Reads each option from the command line, or else the environment, or else its default."""

    parser: argparse.ArgumentParser  # the options are added to it
    env_prefix: str
    options: Mapping[str, Option]
    groups: Sequence[Group]  # in the order of `--help`

    def __post_init__(self) -> None:
        self.parser.epilog = (
            "Every flag can also be set with an environment variable, such as\n"
            f"{self.env_prefix}LOG_LEVEL for --log-level. The flag overrides the variable.\n"
            "Durations are in seconds."
        )
        sections = {group: self.parser.add_argument_group(group.title) for group in self.groups}
        for name, option in self.options.items():
            sections[option.group].add_argument(
                flag_of(name), help=help_line(option), **_argparse_keywords(option)
            )

    def read(self, given: argparse.Namespace) -> dict[str, Any]:
        """Each option's value by name, whether or not it was on the command line.

        An option whose default is absent or `Derived` may be None, or an empty list.
        """
        return defaults_of(self.options) | self.explicit(given)

    def explicit(self, given: argparse.Namespace) -> dict[str, Any]:
        """The values of only those options that a flag or a variable sets."""
        flags = {name: getattr(given, name) for name in self.options}
        values = {name: self._variable(name) if it is None else it for name, it in flags.items()}
        return {name: value for name, value in values.items() if value is not None}

    def _variable(self, name: str) -> Any:
        option, variable = self.options[name], self.env_prefix + name.upper()
        text = os.environ.get(variable, "").strip()
        if option.guards_access and not text and variable in os.environ:
            self.parser.error(f"${variable}: it is empty")
        try:
            return _from_text(option, text) if text else None
        except ValueError as error:
            self.parser.error(f"${variable}: {error}")


def defaults_of(options: Mapping[str, Option]) -> dict[str, Any]:
    return {
        name: _from_text(option, option.default if isinstance(option.default, str) else "")
        for name, option in options.items()
    }


def _from_text(option: Option, text: str) -> Any:
    if option.kind in (Kind.REPEATABLE, Kind.LIST):
        items = [text] if option.secret else _LIST_SEPARATOR.split(text)
        return [option.convert(item) for item in items if item]
    return option.convert(text) if text else None


def program_parser(program: str, usage: str, introduction: str) -> OneLineParser:
    """The parser of a top-level command, with `--help` and `--version`."""
    parser = OneLineParser(program, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version())
    introduce(parser, usage, introduction)
    return parser


def version() -> str:
    try:
        return metadata.version("lockstep-proxy")
    except metadata.PackageNotFoundError:
        return "unknown (not installed)"


def explained(convert: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a converter for argparse, which would otherwise hide the text of its ValueError."""

    def converted(text: str) -> T:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converted


def _argparse_keywords(option: Option) -> dict[str, Any]:
    """argparse gets no defaults, so that None in its result means that the flag was not given."""

    def split_at_commas(text: str) -> list[Any]:
        return [option.convert(item.strip()) for item in text.strip(", ").split(",")]

    if option.kind is Kind.SWITCH:
        return {"action": "store_true", "default": None}
    if option.kind is Kind.LIST:
        convert = explained(split_at_commas)
        return {"metavar": option.metavar, "type": convert, "action": _Flatten, "nargs": "+"}
    action = "append" if option.kind is Kind.REPEATABLE else "store"
    return {"metavar": option.metavar, "type": explained(option.convert), "action": action}


class _Flatten(argparse.Action):
    """Collects `--flag a,b c --flag d` into one flat list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, earlier + [item for items in values for item in items])
