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


class _Answer(msgspec.Struct, kw_only=True):
    message: str
    warning: str = ""  # such as that the change is not saved, or that a door has not applied it
    doors: list[str] = []  # those that have applied it, if several act as one

    def where(self, asked: Remote) -> str:
        return printable(", ".join(self.doors)) if len(self.doors) > 1 else str(asked.address)


class _Progress(_Answer):
    empty: bool
    open_requests: int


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
        help="HTTP address of a PD proxy that sends requests to the engine or DP proxy. One is "
        "enough for those that share their state "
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
    failures, done = [], set()
    for door in doors:
        try:
            answer = await door.ask("/instances/add", _Answer, body)
        except RemoteError as error:
            failures.append(str(error))
            continue
        if (where := answer.where(door)) not in done:
            _warn(door, answer.warning)
            print(f"{member} is put back at {where}.", flush=True)
        done.add(where)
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
        # The front doors that each PD proxy has answered for.
        self._where: dict[Address, str] = {}
        # The latest that has been printed for each of those.
        self._printed: dict[str, str] = {}
        self._warnings: dict[str, str] = {}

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
            self._progress[door.address] = await self._ask_to_drain(door)
        for where, progress in {self._where[at]: it for at, it in self._progress.items()}.items():
            if progress != self._printed.get(where):
                print(f"{self._member} at {where}: {progress}", flush=True)
            self._printed[where] = progress
        return set(self._progress.values()) == {_EMPTY}

    async def _ask_to_drain(self, door: Remote) -> str:
        try:
            answer = await door.ask("/instances/drain", _Progress, self._body)
        except RemoteError as error:
            if error.may_pass and door.address in self._progress:
                return f"{error}; still trying"
            raise
        where = self._where[door.address] = answer.where(door)
        if answer.warning != self._warnings.get(where):
            _warn(door, answer.warning)
        self._warnings[where] = answer.warning
        if answer.empty:
            return _EMPTY
        if answer.open_requests:
            return f"draining, {counted(answer.open_requests, 'open request')}"
        return "draining; requests elsewhere still need it"

    def _what_stays(self) -> str:
        if not self._progress:
            return ""
        doors = ", ".join(dict.fromkeys(self._where.values()))
        return f"; {self._member} stays drained at {doors} until it is put back with --undo"
