"""Take an engine or a DP proxy out of service, and wait for its requests to finish."""

import argparse
import asyncio
import sys

import msgspec

from lockstep_cli.operate import remote
from lockstep_cli.operate.remote import Remote, RemoteError
from lockstep_cli.operate.text import counted, printable
from proxy_core.config.flags import explained
from proxy_core.config.help import ADDRESS_HELP, introduce
from proxy_core.config.values import positive_seconds
from proxy_core.errors import StartupError
from registry.address import Address

_POLL_SECONDS = 0.25
_EMPTY = "empty"

_INTRODUCTION = f"""\
Stop sending new requests to an engine or a DP proxy, and wait for its open
requests to finish. The exit status is 0 once they have, and 1 after a timeout.

Example:
  lockstep drain 10.0.0.3:10004 --url 10.0.0.1:10001

{ADDRESS_HELP}"""


class _PutBack(msgspec.Struct):
    message: str
    warning: str = ""  # that the change is not saved


class _Progress(msgspec.Struct):
    empty: bool
    open_requests: int
    warning: str = ""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "ADDRESS [--url ADDRESS]... [--move | --undo] [FLAGS]", _INTRODUCTION)
    address = explained(Address.parse)
    parser.add_argument(
        "member",
        type=address,
        metavar="ADDRESS",
        help="HTTP address of the prefiller, decoder, DP proxy or independent rank to drain",
    )
    parser.add_argument(
        "--node",
        type=address,
        metavar="ADDRESS",
        help="HTTP address of the rank's DP proxy, if several have a rank with that address",
    )
    parser.add_argument(
        "--url",
        type=address,
        action="append",
        metavar="ADDRESS",
        help="HTTP address of a PD proxy that sends requests to the engine or DP proxy "
        f"(repeatable; {remote.URL_DEFAULT})",
    )
    parser.add_argument(
        "--timeout",
        type=explained(positive_seconds),
        default="600",
        metavar="SECONDS",
        help="longest wait for the open requests to finish. After a timeout the drain stays in "
        "effect (default: %(default)s)",
    )
    parser.add_argument(
        "--move",
        action="store_true",
        help="move the streams that can be resumed to other decoders at once, instead of waiting "
        "for them to end",
    )
    parser.add_argument(
        "--undo", action="store_true", help="put the engine or DP proxy back into service"
    )
    remote.add_key_flag(parser)


async def run(arguments: argparse.Namespace) -> None:
    async with remote.open_session(arguments.admin_key) as http:
        doors = [Remote(http, address) for address in arguments.url or remote.default_addresses()]
        body: dict[str, object] = {"instances": str(arguments.member)}
        if arguments.move:
            body["move"] = True
        if arguments.node:
            body["node"] = str(arguments.node)
        if arguments.undo:
            await _put_back(arguments.member, body, doors)
        else:
            await _Drain(arguments.member, body, doors).run(arguments.timeout)


async def _put_back(member: Address, body: dict[str, object], doors: list[Remote]) -> None:
    failures = []
    for door in doors:
        try:
            _warn(door, (await door.ask("/instances/add", _PutBack, body)).warning)
            print(f"{member} is put back at {door.address}.", flush=True)
        except RemoteError as error:
            failures.append(str(error))
    if failures:
        raise StartupError("; ".join(failures))


def _warn(door: Remote, warning: str) -> None:
    if warning:
        print(f"lockstep: warning: at {door.address}, {printable(warning)}", file=sys.stderr)


class _Drain:
    """Drains one member at each PD proxy, and prints the progress until all report it empty."""

    def __init__(self, member: Address, body: dict[str, object], doors: list[Remote]) -> None:
        self._member, self._body = member, body
        self._doors = doors
        # The latest progress at each PD proxy that has accepted the drain.
        self._progress: dict[Address, str] = {}
        self._warnings: dict[Address, str] = {}

    async def run(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                while not await self._is_empty_everywhere():
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise StartupError(f"not empty after {timeout:g} s{self._what_stays()}") from None
        except RemoteError as error:
            raise StartupError(f"{error}{self._what_stays()}") from None
        except asyncio.CancelledError:
            print(f"lockstep: interrupted{self._what_stays()}", file=sys.stderr)
            raise
        print(f"{self._member} is empty, and gets no work until it is put back with --undo.")

    async def _is_empty_everywhere(self) -> bool:
        # Each round asks for the drain again, in case a PD proxy has lost its state file.
        for door in self._doors:
            progress = await self._ask_to_drain(door)
            if progress != self._progress.get(door.address):
                print(f"{self._member} at {door.address}: {progress}", flush=True)
            self._progress[door.address] = progress
        return set(self._progress.values()) == {_EMPTY}

    async def _ask_to_drain(self, door: Remote) -> str:
        try:
            answer = await door.ask("/instances/drain", _Progress, self._body)
        except RemoteError as error:
            if error.may_pass and door.address in self._progress:
                return f"{error}; still trying"
            raise
        if answer.warning != self._warnings.get(door.address):
            _warn(door, answer.warning)
        self._warnings[door.address] = answer.warning
        if answer.empty:
            return _EMPTY
        if answer.open_requests:
            return f"draining, {counted(answer.open_requests, 'open request')}"
        return "draining; requests elsewhere still need it"

    def _what_stays(self) -> str:
        if not self._progress:
            return ""
        doors = ", ".join(map(str, self._progress))
        return f"; {self._member} stays drained at {doors} until it is put back with --undo"
