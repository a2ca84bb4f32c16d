"""Show a proxy's engines as a tree, with their state, load and latency."""

import argparse
import asyncio
import io
import json
import sys
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from lockstep_cli.operate import remote
from lockstep_cli.operate.drawing import draw
from lockstep_cli.operate.remote import Remote, RemoteError
from proxy_core.config.flags import explained
from proxy_core.config.help import ADDRESS_HELP, introduce
from registry.address import Address

_WATCH_SECONDS = 1

_INTRODUCTION = f"""\
Show the engines and DP proxies behind a running proxy as a tree, with their
state, load and latency.

Example:
  lockstep status 10.0.0.1:10001 --watch

{ADDRESS_HELP}"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "[ADDRESS] [--watch] [FLAGS]", _INTRODUCTION)
    where, address = parser.add_mutually_exclusive_group(), explained(Address.parse)
    purpose = f"HTTP address of the PD proxy or DP proxy to ask ({remote.URL_DEFAULT})"
    where.add_argument("proxy", nargs="?", type=address, metavar="ADDRESS", help=purpose)
    where.add_argument(
        "--url", type=address, metavar="ADDRESS", help="another way to give the proxy's ADDRESS"
    )
    parser.add_argument("--watch", action="store_true", help="refresh every second until Ctrl-C")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the JSON of /status instead of a tree. With --watch, print one line per second",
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
    address = arguments.proxy or arguments.url or remote.default_addresses()[0]
    async with remote.open_session(arguments.admin_key) as http:
        proxy = Remote(http, address)
        if arguments.json and arguments.watch:
            await _watch_json(proxy)
        elif arguments.json:
            print(json.dumps(await proxy.ask("/status", dict[str, Any]), indent=2))
        elif arguments.watch:
            await _watch_tree(proxy, arguments.all)
        else:
            Console().print(draw(await proxy.status(), str(address), arguments.all))


async def _watch_json(proxy: Remote) -> None:
    while True:
        try:
            reading = await proxy.ask("/status", dict[str, Any])
        except RemoteError as error:
            if not error.may_pass:
                raise
            reading = {"error": {"message": str(error)}}
        print(json.dumps(reading), flush=True)
        await asyncio.sleep(_WATCH_SECONDS)


async def _watch_tree(proxy: Remote, everything: bool) -> None:
    console = Console()
    last: list[RenderableType] = []
    with Live(console=console, auto_refresh=False, screen=console.is_terminal) as live:
        while True:
            try:
                tree = draw(await proxy.status(), str(proxy.address), everything)
                frame = Group(Text(time.strftime("%X"), "dim"), tree)
                last = [Text("The last answer was at", "dim", end=" "), frame]
            except RemoteError as error:
                if not error.may_pass:
                    raise
                frame = Group(Text(f"{error}; still trying", "bold red"), *last)
            if console.is_terminal:
                live.update(frame, refresh=True)
            else:
                console.print(frame, Text())
            await asyncio.sleep(_WATCH_SECONDS)
