"""Take a member out of service, and wait until no request needs it."""

import argparse
import asyncio
import sys

from lockstep_cli.operate import remote
from lockstep_cli.operate.answers import Done, Draining
from lockstep_cli.operate.remote import Remote, RemoteError
from lockstep_cli.operate.text import counted
from proxy_core.config.flags import explained
from proxy_core.config.values import positive_seconds
from proxy_core.errors import StartupError
from registry.address import Address

_POLL_SECONDS = 0.25
_EMPTY = "empty"


def add_flags(parser: argparse.ArgumentParser) -> None:
    address = explained(Address.parse)
    parser.add_argument(
        "member", type=address, metavar="ADDRESS", help="a prefiller, a decoder or a DP proxy"
    )
    parser.add_argument(
        "--url",
        type=address,
        action="append",
        metavar="FRONT_DOOR",
        help=f"each front door that uses it (repeatable; {remote.URL_DEFAULT})",
    )
    parser.add_argument(
        "--timeout",
        type=explained(positive_seconds),
        default="600",
        metavar="SECONDS",
        help="how long to wait for it to empty (default: %(default)s)",
    )
    parser.add_argument("--undo", action="store_true", help="put it back into service")
    remote.add_key_flag(parser)


async def run(arguments: argparse.Namespace) -> None:
    async with remote.open_session(arguments.admin_key) as http:
        doors = [Remote(http, address) for address in arguments.url or remote.default_addresses()]
        if arguments.undo:
            await _put_back(arguments.member, doors)
        else:
            await _Drain(arguments.member, doors).run(arguments.timeout)


async def _put_back(member: Address, doors: list[Remote]) -> None:
    failures = []
    for door in doors:
        try:
            await door.ask("/instances/add", Done, {"instances": str(member)})
            print(f"{member} is put back at {door.address}.", flush=True)
        except RemoteError as error:
            failures.append(str(error))
    if failures:
        raise StartupError("; ".join(failures))


class _Drain:
    def __init__(self, member: Address, doors: list[Remote]) -> None:
        self._member = member
        self._doors = doors
        self._progress: dict[Address, str] = {}  # at the front doors that have taken the order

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
        # Each round gives the order again, since a front door that has restarted has forgotten it.
        for door in self._doors:
            progress = await self._order(door)
            if progress != self._progress.get(door.address):
                print(f"{self._member} at {door.address}: {progress}", flush=True)
            self._progress[door.address] = progress
        return set(self._progress.values()) == {_EMPTY}

    async def _order(self, door: Remote) -> str:
        try:
            answer = await door.ask("/instances/drain", Draining, {"instances": str(self._member)})
        except RemoteError as error:
            if error.may_pass and door.address in self._progress:
                return f"{error}; still trying"
            raise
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
