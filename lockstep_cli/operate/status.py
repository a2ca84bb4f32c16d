"""Show a proxy's engines as a tree, with their state, load and latency."""

import argparse
import asyncio
import io
import json
import sys
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from lockstep_cli.operate import remote
from lockstep_cli.operate.drawing import draw
from lockstep_cli.operate.remote import Reading, Remote, RemoteError
from proxy_core.config.help import ADDRESS_HELP, introduce
from proxy_core.errors import StartupError

_WATCH_SECONDS = 1

_INTRODUCTION = f"""\
Show the engines and DP proxies behind a running proxy as a tree, with their
state, load and latency. Front doors that act as one are shown once.

Example:
  lockstep status 10.0.0.1:10001 --watch

{ADDRESS_HELP}"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "[ADDRESS]... [--watch] [FLAGS]", _INTRODUCTION)
    remote.add_addresses(parser, "the PD proxy or DP proxy to ask")
    parser.add_argument("--watch", action="store_true", help="refresh every second until Ctrl-C")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the JSON of /status instead of a tree, for one proxy after another. With "
        "--watch, print one line per proxy and second",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="show every engine, rank, tenant and key. Without this flag, a large cluster is "
        "folded to the parts that need attention, and to the busiest tenants",
    )
    remote.add_key_flag(parser)


async def run(arguments: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has the bars' characters
    async with remote.open_session(arguments.admin_key) as http:
        proxies = [Remote(http, address) for address in remote.addresses(arguments)]
        if arguments.json and arguments.watch:
            await _watch_json(proxies)
        elif arguments.watch:
            await _watch_trees(proxies, arguments.all)
        else:
            await _show(proxies, arguments.json, arguments.all)


async def _show(proxies: list[Remote], as_json: bool, everything: bool) -> None:
    """One that cannot be read does not hide the others."""
    readings = await remote.read_services(proxies)
    found = {proxy: one for proxy, one in readings.items() if isinstance(one, Reading)}
    for number, (proxy, one) in enumerate(found.items()):
        if as_json:
            print(json.dumps(one.json, indent=2))
        else:
            tree = draw(one.status, str(proxy.address), everything)
            Console().print(Group(Text(), tree) if number else tree)
    if errors := [str(one) for proxy, one in readings.items() if proxy not in found]:
        raise StartupError("; ".join(errors))


async def _watch_json(proxies: list[Remote]) -> None:
    while True:
        for one in (await _read_again(proxies)).values():
            line = one.json if isinstance(one, Reading) else {"error": {"message": str(one)}}
            print(json.dumps(line), flush=True)
        await asyncio.sleep(_WATCH_SECONDS)


async def _watch_trees(proxies: list[Remote], everything: bool) -> None:
    console = Console()
    last: dict[Remote, list[RenderableType]] = {}
    with Live(console=console, auto_refresh=False, screen=console.is_terminal) as live:
        while True:
            frames = []
            for proxy, one in (await _read_again(proxies)).items():
                if isinstance(one, Reading):
                    tree = draw(one.status, str(proxy.address), everything)
                    frame = Group(Text(time.strftime("%X"), "dim"), tree, Text())
                    last[proxy] = [Text("The last answer was at", "dim", end=" "), frame]
                else:
                    frame = Group(Text(f"{one}; still trying", "bold red"), *last.get(proxy, ()))
                frames.append(frame)
            if console.is_terminal:
                live.update(Group(*frames), refresh=True)
            else:
                console.print(*frames)
            await asyncio.sleep(_WATCH_SECONDS)


async def _read_again(proxies: list[Remote]) -> dict[Remote, Reading | RemoteError]:
    """Raises RemoteError if asking again cannot help."""
    readings = await remote.read_services(proxies)
    for one in readings.values():
        if isinstance(one, RemoteError) and not one.may_pass:
            raise one
    return readings
