"""An HTTP client for a running proxy, and the flags that give the proxy's address and key."""

import argparse
import asyncio
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec

from lockstep_cli.operate import local_key
from lockstep_cli.operate.text import printable
from proxy_core.config.flags import explained
from proxy_core.config.keys import client_key
from proxy_core.errors import StartupError, describe
from proxy_core.status import DpStatus, PdStatus, decode_status
from registry.address import Address

T = TypeVar("T")

_USUAL_URL = "127.0.0.1:10001"
URL_DEFAULT = f"default: $LOCKSTEP_URL, or else {_USUAL_URL}"
_KEY_HINT = " (give --admin-key, or set LOCKSTEP_ADMIN_KEY)"


class _Error(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Error


class RemoteError(StartupError):
    """A proxy could not be reached, refused a request, or sent an answer that we cannot read."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(printable(message))
        self.status = status  # the HTTP status, or 0 if there was no answer

    @property
    def may_pass(self) -> bool:
        """Whether asking again could help."""
        return not 400 <= self.status < 500


def add_key_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--admin-key",
        type=explained(client_key),
        default=os.environ.get("LOCKSTEP_ADMIN_KEY") or None,
        metavar="KEY",
        help="admin key of the proxy (default: $LOCKSTEP_ADMIN_KEY, or else the key that a proxy "
        "on this host has made for itself)",
    )


def add_addresses(parser: argparse.ArgumentParser, what: str) -> None:
    address, purpose = explained(Address.parse), f"HTTP address of {what}"
    parser.add_argument(
        "proxy",
        nargs="*",
        type=address,
        metavar="ADDRESS",
        help=f"{purpose} (repeatable; {URL_DEFAULT})",
    )
    parser.add_argument(
        "--url",
        type=address,
        action="append",
        default=[],
        metavar="ADDRESS",
        help="another way to give a proxy's ADDRESS (repeatable)",
    )


def addresses(arguments: argparse.Namespace) -> list[Address]:
    return list(dict.fromkeys([*arguments.proxy, *arguments.url] or default_addresses()))


def default_addresses() -> list[Address]:
    urls = os.environ.get("LOCKSTEP_URL", "").replace(",", " ").split()
    try:
        return [Address.parse(url) for url in urls or [_USUAL_URL]]
    except ValueError as error:
        raise StartupError(f"$LOCKSTEP_URL: {error}") from None


def open_session(admin_key: str | None, timeout: float = 10) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
    return aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(timeout))


class Reading(NamedTuple):
    """A proxy's /status. Only the JSON has the keys of a newer release."""

    status: PdStatus | DpStatus
    json: dict[str, Any]


class Remote:
    """Sends requests to one running proxy, and decodes its answers."""

    def __init__(self, http: aiohttp.ClientSession, address: Address) -> None:
        self.address = address
        self._http = http

    async def read(self) -> Reading | RemoteError:
        def decode(data: bytes) -> Reading:
            return Reading(decode_status(data), msgspec.json.decode(data))

        try:
            return await self._request("/status", decode, None)
        except RemoteError as error:
            return error

    async def ask(self, path: str, shape: type[T], body: object = None) -> T:
        """POST the body, or GET if there is none, and decode the answer. Raises RemoteError."""
        return await self._request(path, msgspec.json.Decoder(shape).decode, body)

    async def _request(self, path: str, decode: Callable[[bytes], T], body: object) -> T:
        method, url = "GET" if body is None else "POST", self.address.url + path
        try:
            async with self._http.request(method, url, json=body, allow_redirects=False) as reply:
                answer = await reply.read()
            may_look = reply.status == 401 and "Authorization" not in self._http.headers
            if may_look and (found := await local_key.find(self.address, reply.headers)):
                async with self._http.request(
                    method,
                    found.address.url + path,
                    json=body,
                    headers={
                        "Authorization": f"Bearer {found.key}",
                        "Host": self.address.authority,
                    },
                    server_hostname=self.address.host if self.address.tls else None,
                    allow_redirects=False,
                ) as reply:
                    answer = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = "no answer in time" if isinstance(error, TimeoutError) else describe(error)
            raise RemoteError(f"cannot reach {self.address}: {cause}") from None
        try:
            if reply.status == 200:
                return decode(answer)
            said = msgspec.json.decode(answer, type=_Refusal).error.message
        except ValueError:
            said = f"that is not what a Lockstep proxy says to {method} {path}"
        hint = _KEY_HINT if reply.status == 401 else ""
        raise RemoteError(f"{self.address} answered {reply.status}: {said}{hint}", reply.status)


async def read_services(proxies: list[Remote]) -> dict[Remote, Reading | RemoteError]:
    """Read each status, but leave out a front door whose figures an earlier one includes."""
    readings, covered = {}, set[str]()
    for proxy, one in zip(proxies, await asyncio.gather(*(p.read() for p in proxies)), strict=True):
        status = one.status if isinstance(one, Reading) else None
        doors = status.doors if isinstance(status, PdStatus) else []
        if not any(door.this and door.id in covered for door in doors):
            readings[proxy] = one
            covered |= {door.id for door in doors if door.answered}
    return readings
