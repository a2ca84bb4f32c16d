"""Declaring options.

An option is declared once, as a field of a frozen settings dataclass:

    port: int = LISTENING.option(port_number, "10001", "PORT", "HTTP port that clients call")

The field's name gives the flag and the environment variable. The rest gives the option's line in
`--help` and its row in docs/reference.md, which `make reference` rewrites.
"""

import dataclasses
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from proxy_core.config.values import yes_or_no

T = TypeVar("T")
Convert = Callable[[str], T]  # raises ValueError with the reason


class Kind(enum.Enum):
    """How an option is written on the command line."""

    SINGLE = enum.auto()  # --flag A
    REPEATABLE = enum.auto()  # --flag A --flag B
    LIST = enum.auto()  # --flag A B, or --flag A,B
    SWITCH = enum.auto()  # --flag


@dataclass(frozen=True)
class Derived:
    """A default that the program works out for itself. Until then the option has no value."""

    description: str


Default = str | Derived | None  # a string is spelled as it would be on the command line


@dataclass(frozen=True)
class Option:
    """Everything that is known about an option, except its name."""

    group: "Group"
    kind: Kind
    convert: Convert[Any]
    default: Default
    metavar: str
    help: str  # Markdown; `--help` leaves out the backticks and the links' targets
    # An empty variable normally means the default. If the option guards access, it is an error,
    # because an unset shell variable must not leave a port open.
    guards_access: bool = False
    # A secret is left out of the settings' `repr`. Its variable is one value, commas and all.
    secret: bool = False


@dataclass(frozen=True)
class Group:
    """A heading in `--help`. Its methods declare the settings fields that are listed under it.

    Like `dataclasses.field`, each method claims to return the field's value, so that mypy checks
    the converter against the field's type.
    """

    title: str

    @overload
    def option(
        self, convert: Convert[T], default: str | Derived, metavar: str, help: str, **traits: bool
    ) -> T: ...

    @overload
    def option(
        self, convert: Convert[T], default: None, metavar: str, help: str, **traits: bool
    ) -> T | None: ...

    def option(
        self, convert: Convert[Any], default: Default, metavar: str, help: str, **traits: bool
    ) -> Any:
        """An option with one value. The traits are `Option`'s `guards_access` and `secret`."""
        return _field(Option(self, Kind.SINGLE, convert, default, metavar, help, **traits))

    def repeatable(
        self, convert: Convert[T], default: Default, metavar: str, help: str, **traits: bool
    ) -> list[T]:
        """An option that adds one value each time it is given."""
        option = Option(self, Kind.REPEATABLE, convert, default, metavar, help, **traits)
        field: list[T] = _field(option)
        return field

    def switch(self, help: str) -> bool:
        """An option that takes no value, and is off unless it is given."""
        field: bool = _field(Option(self, Kind.SWITCH, yes_or_no, "no", "", help))
        return field


# A default for options that must be given. The program checks that they were.
REQUIRED = Derived("required")


def options_of(settings: type[Any]) -> dict[str, Option]:
    """The options that a settings dataclass declares or inherits, by field name."""
    fields = dataclasses.fields(settings)
    return {field.name: field.metadata[Option] for field in fields if Option in field.metadata}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _field(option: Option) -> Any:
    return dataclasses.field(repr=not option.secret, metadata={Option: option})
