"""The `lockstep` command and its subcommands."""

import os
import sys
from collections.abc import Sequence

import uvloop

from lockstep_cli import demo, join, sim
from lockstep_cli.operate import check, drain, key_label, status
from lockstep_cli.replay import command as replay
from proxy_core.config.flags import OneLineParser, version
from proxy_core.config.help import introduce
from proxy_core.errors import StartupError

_INTRODUCTION = """\
Try out, inspect and operate a cluster of pd-proxy and dp-proxy.

Examples:
  lockstep demo
  lockstep status 10.0.0.1:10001 --watch
  lockstep join --help"""

# Each module has `add_flags` and `run`, and its docstring is its line in `lockstep --help`.
_COMMANDS = {
    "demo": demo,
    "status": status,
    "check": check,
    "drain": drain,
    "key-label": key_label,
    "sim": sim,
    "join": join,
    "replay": replay,
}


def make_parser() -> OneLineParser:
    parser = OneLineParser("lockstep")
    introduce(parser, "COMMAND [FLAGS]", _INTRODUCTION)
    parser.add_argument("--version", action="version", version=version())
    # Without `prog`, argparse would put the whole usage line in front of each subcommand's name.
    commands = parser.add_subparsers(
        title="Commands", prog=parser.prog, required=True, metavar="COMMAND"
    )
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, allow_abbrev=False)
        module.add_flags(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        # Some subcommands are async. The others have finished when `run` returns.
        if coroutine := arguments.run(arguments):
            uvloop.run(coroutine)
    except StartupError as error:
        print(f"lockstep: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `| head` does. Python flushes stdout at exit, which would fail
        # again unless stdout points somewhere else.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
