"""The tables of options in docs/reference.md."""

import re

from proxy_core.config.options import Derived, Kind, flag_of


def markdown_table(options):
    """The options' table in docs/reference.md."""
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for name, option in options.items():
        flag = f"{flag_of(name)} {option.metavar}".strip()
        meaning = sentence(option.help)
        if option.kind is Kind.REPEATABLE:
            meaning += " You can repeat this flag."
        rows.append(f"| `{flag}` | {default_text(option)} | {meaning} |")
    return "\n".join(rows)


def sentence(help):
    """A help text with a capital letter and a full stop. The text may start with a link."""
    return re.sub(r"\w", lambda letter: letter[0].upper(), help, count=1) + "."


def default_text(option):
    if option.kind is Kind.SWITCH:
        return "off"
    if isinstance(option.default, Derived):
        return option.default.description
    return option.default or "none"
