"""The file in which a front door remembers what operators have done: members, drains and pauses.

Release 0.1.0 ignores the keys that it does not know. So the version is still 1, and a rollback
keeps the members and the drains.
"""

import asyncio
import contextlib
import logging
import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, convert, json, structs

from pd_proxy.admission.adapters import Adapter
from pd_proxy.admission.pause import Pause
from pd_proxy.discovery.kv_store import Tracer
from pd_proxy.discovery.roster import Named
from pd_proxy.fleet.directives import Edition, Kind
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.storage.write_behind import WriteBehind
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.state_file import StateFile
from registry import clock
from registry.address import Address

log = logging.getLogger(__name__)

_VERSION = 1
_POLL = 0.002
_PATIENCE = 3.0


class Remembered(Struct, frozen=True, omit_defaults=True):
    """What operators have done to one deployment, and what took long to learn about it."""

    added: dict[Literal["prefill", "decode"], list[str]] = {}
    drained: dict[str, str] = {}  # with the incarnation of the process that has confirmed it
    removed: list[str] = []
    pauses: int = 0  # how many there have been
    pause: Pause | None = None
    tracer: Tracer | None = None  # shows whose KV the engines' store holds
    seats: Annotated[int, Meta(ge=0)] = 0  # the sequences that a decode rank runs at once

    @classmethod
    def of(cls, state: DeploymentState) -> "Remembered":
        cordons, added = state.agreed.cordons, state.agreed.added
        roles: tuple[Literal["prefill", "decode"], ...] = ("prefill", "decode")
        specs = {role: [str(one.spec) for one in added if one.role == role] for role in roles}
        return cls(
            {role: of for role, of in specs.items() if of},
            {str(address): by for address, by in cordons.drains().items()},
            sorted(map(str, cordons.removals())),
            state.agreed.gate.closings,
            state.agreed.gate.pause,
            state.local.kv_store.tracer,
            state.local.seat_watch.usual,
        )

    def members(self) -> list[Named]:
        return [Named(role, EndpointSpec.parse(s)) for role, of in self.added.items() for s in of]

    def cordons(self) -> tuple[dict[Address, str], set[Address]]:
        """Return the drains and the removed addresses."""
        drains = {Address.parse(address): by for address, by in self.drained.items()}
        return drains, set(map(Address.parse, self.removed))

    def without_drains_of(self, addresses: set[Address]) -> "Remembered":
        drained = {at: by for at, by in self.drained.items() if Address.parse(at) not in addresses}
        return structs.replace(self, drained=drained)

    def in_words(self) -> str:
        added = [spec for of in self.added.values() for spec in of]
        lists = {"added": added, "drained": list(self.drained), "removed": self.removed}
        parts = [f"{done} {', '.join(which)}" for done, which in lists.items() if which]
        return "; ".join([*parts, self.pause.in_words()] if self.pause else parts)


class Content(Struct, frozen=True):
    """The whole file."""

    version: int = _VERSION
    deployments: dict[str, Remembered] = {}
    paused: bool = False  # as a whole
    to_resume: list[str] = []  # members that a /resume has not reached yet
    host: str = ""  # the --host of the process that wrote it, which 0.1.0 does not give
    # Only a front door that shares its state has these. All the above then follows from them.
    directives: Edition | None = None
    adapters: list[Adapter] = []

    @property
    def is_blank(self) -> bool:
        is_untouched = all(one == Remembered() for one in self.deployments.values())
        return is_untouched and not (
            self.paused or self.to_resume or self.directives or self.adapters
        )


class FleetStore:
    """Loads the file once. A thread writes each change, and tries again until that works."""

    def __init__(self, path: Path, host: str, port: int, is_writer: bool) -> None:
        """Of a front door's workers, all read the file and one writes it."""
        self.path, self._host, self._is_writer = path, host, is_writer
        self._file = StateFile(path, _VERSION)
        own = self._file.load(_decode)
        self.loaded = own or self._left_by_old_release(path.with_name(f"pd-proxy-{port}.json"))
        if self.loaded.is_blank and not own:
            self._mention_files_of_other_hosts(port)
        self._wanted = self._tried = self._written = own or Content()
        self._has_loaded = not self.loaded.is_blank
        self._writer = WriteBehind("state file", self._write)

    @property
    def error(self) -> str:
        """Why the latest write failed."""
        return self._file.error

    def save(self, content: Content) -> None:
        content = structs.replace(content, host=self._host)
        # A front door that no operator has touched leaves no file.
        has_nothing_to_say = content.is_blank and self._wanted.is_blank and not self._has_loaded
        if content != self._wanted and self._is_writer and not has_nothing_to_say:
            self._wanted = content
            self._writer.wake()

    async def why_unsaved(self) -> str:
        """Wait for the write of what has been saved so far. Return "" if it is on the disk."""
        deadline = clock.now() + _PATIENCE
        while self._tried is not self._wanted:
            if clock.now() > deadline:
                return f"the disk has not taken {self.path} in {_PATIENCE:g} s"
            await asyncio.sleep(_POLL)
        return self.error and f"cannot write {self.path}: {self.error}"

    def close(self) -> None:
        self._writer.finish()
        if self._written is not self._wanted:
            log.warning("the latest drains, members or pause were never written to %s", self.path)

    def _left_by_old_release(self, path: Path) -> Content:
        """Release 0.1.0 named the file by the port alone, whatever the address."""
        is_ours_to_take = path != self.path and os.path.exists(path)
        old = StateFile(path, _VERSION).load(_decode) if is_ours_to_take else None
        if not old or old.host:
            return Content()
        # If it stayed, a start with another --host would bring back drains that have since ended.
        with contextlib.suppress(OSError):
            if self._is_writer:
                path.replace(self.path)
        return old

    def _mention_files_of_other_hosts(self, port: int) -> None:
        for pattern in (f"pd-proxy-{port}.json", f"pd-proxy-{port}-*.json"):
            for path in self.path.parent.glob(pattern):
                log.warning(
                    "%s is for another --host, so its drains and pauses do not apply; if this "
                    "proxy has only moved, stop it and rename that file to %s",
                    path,
                    self.path.name,
                )

    def _write(self) -> bool:
        content = self._wanted
        cost = "until that works, a restart would forget the latest drains, members and pause"
        if content is not self._written and self._file.save(content, cost):
            self._written = content
        self._tried = content
        return self._written is content


def _decode(text: str) -> Content:
    content = json.decode(text, type=Content)
    # An address that is wrong must fail here, where the file is set aside.
    addresses = list(content.to_resume)
    for one in content.deployments.values():
        one.members()
        addresses += [*one.drained, *one.removed]
        addresses += [*one.pause.members, *one.pause.engines] if one.pause else []
    for directive in content.directives.directives if content.directives else ():
        if directive.key.kind is not Kind.PAUSE:
            addresses.append(directive.key.address)
        if directive.key.kind is Kind.ADD and directive.in_force:
            convert({"added": {directive.role: [directive.spec]}}, Remembered).members()
        addresses += [*directive.pause.members, *directive.pause.engines] if directive.pause else []
    for address in addresses:
        Address.parse(address)
    return content
