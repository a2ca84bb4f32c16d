"""The `lockstep` command and its subcommands."""

import os
import sys
from collections.abc import Sequence

import uvloop

from lockstep_cli import demo, join, sim
from lockstep_cli.operate import drain, status
from lockstep_cli.replay import command as replay
from proxy_core.config.flags import OneLineParser, version
from proxy_core.errors import StartupError

_COMMANDS = {
    "demo": demo,
    "status": status,
    "drain": drain,
    "sim": sim,
    "join": join,
    "replay": replay,
}


def make_parser() -> OneLineParser:
    parser = OneLineParser("lockstep", description="Tools around pd-proxy and dp-proxy.")
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_flags(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        if coroutine := arguments.run(arguments):
            uvloop.run(coroutine)
    except StartupError as error:
        print(f"lockstep: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As under `| head`. Python would complain again when it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
