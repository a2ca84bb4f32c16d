"""Generates the tables of flags in docs/reference.md. `make reference` runs this module.

Each table replaces whatever stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
from pathlib import Path

from dp_proxy import settings as dp
from lockstep_cli import cli
from pd_proxy.config import old_flags
from pd_proxy.config import settings as pd
from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.options import options_of
from tests.support.option_tables import markdown_table, sentence

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
PAGES = (PAGE, PAGE.with_name("tenants.md"))
_BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_CODE = re.compile(r"--[a-z-]+|\$\w+|/status")


def regenerate(text):
    tables = _tables()
    return _BLOCK.sub(lambda block: f"{block[1]}\n{tables[block[2]]}\n\n{block[3]}", text)


def subcommand(name):
    [commands] = [
        a for a in cli.make_parser()._actions if isinstance(a, argparse._SubParsersAction)
    ]
    return commands.choices[name]


def _tables():
    of_pd, of_dp = _in_help_order(pd.make_flags()), _in_help_order(dp.make_flags())
    both = {name: option for name, option in of_pd.items() if of_dp.get(name) is option}
    deadlines = {name: option for name, option in of_pd.items() if option.group is pd.DEADLINES}
    # docs/connectors.md explains the example proxies' flags.
    elsewhere = both | deadlines | old_flags.OPTIONS
    return {
        "both proxies": markdown_table(both),
        "pd-proxy": markdown_table(_without(of_pd, elsewhere)),
        "deadlines": markdown_table(deadlines),
        "dp-proxy": markdown_table(_without(of_dp, both)),
        "lockstep join": markdown_table(_in_help_order(subcommand("join").get_default("flags"))),
        "tenants": _of_keys(markdown_table(options_of(TenantSettings))),
        "lockstep status": _argparse_table(subcommand("status")),
        "lockstep check": _argparse_table(subcommand("check")),
        "lockstep drain": _argparse_table(subcommand("drain")),
    }


def _of_keys(table):
    """Turn a table of flags into one of the config file's keys."""
    table = re.sub(r"`--([a-z-]+)[^`]*`(?= \|)", r"`\1`", table).replace("| Flag |", "| Key |")
    return table.replace(" You can repeat this flag.", "")


def _in_help_order(flags):
    return dict(sorted(flags.options.items(), key=lambda item: flags.groups.index(item[1].group)))


def _without(options, names):
    return {name: option for name, option in options.items() if name not in names}


def _argparse_table(parser):
    """The table of a command that has no settings class, and gives its flags to argparse."""
    rows = ["| Argument | Meaning |", "|---|---|"]
    for action in parser._actions:
        if action.dest != "help":
            argument = " ".join([*action.option_strings, action.metavar or ""]).strip()
            meaning = _CODE.sub(r"`\g<0>`", action.help % vars(action))
            rows.append(f"| `{argument}` | {sentence(meaning)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerate(page.read_text()))
