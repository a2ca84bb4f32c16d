"""The file in which a PD proxy remembers what operators have done on the /instances routes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from pd_proxy.deployment_state import DeploymentState
from pd_proxy.discovery.roster import Named
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.state_file import StateFile
from registry.address import Address

_VERSION = 1


class _Entry(msgspec.Struct):
    added: dict[Literal["prefill", "decode"], list[str]] = {}
    drained: dict[str, str] = {}  # with the incarnation of the process that has confirmed it
    removed: list[str] = []


class _File(msgspec.Struct):
    version: int
    deployments: dict[str, _Entry] = {}


class Remembered(NamedTuple):
    """What operators have done to one deployment."""

    added: list[Named]
    drained: dict[Address, str]
    removed: set[Address]


class RosterStore:
    """Loads the file once, and writes it whenever its content has changed."""

    def __init__(self, directory: Path, http_port: int) -> None:
        self._file = StateFile(directory / f"pd-proxy-{http_port}.json", _VERSION)
        self._saved: dict[str, Remembered] = self._file.load(_decode) or {}

    def of(self, name: str) -> Remembered:
        added, drained, removed = self._saved.get(name) or Remembered([], {}, set())
        return Remembered(list(added), dict(drained), set(removed))

    def save(self, states: Iterable[DeploymentState]) -> None:
        now = {state.name: it for state in states if any(it := _remembered(state))}
        if now == self._saved:
            return
        content = {"version": _VERSION, "deployments": {n: _encode(it) for n, it in now.items()}}
        # A write that fails is not repeated until the next change, so it cannot flood the log.
        self._saved = now
        self._file.save(content, "a restart will forget drains and added members")


def _remembered(state: DeploymentState) -> Remembered:
    cordons = state.membership.cordons
    return Remembered(list(state.roster.added.values()), cordons.drains(), set(cordons.removed))


def _encode(remembered: Remembered) -> dict[str, object]:
    added: dict[str, list[str]] = {}
    for role, spec in remembered.added:
        added.setdefault(role, []).append(str(spec))
    drained = {str(address): by for address, by in remembered.drained.items()}
    return {"added": added, "drained": drained, "removed": sorted(map(str, remembered.removed))}


def _decode(text: str) -> dict[str, Remembered]:
    return {
        name: Remembered(
            [Named(role, EndpointSpec.parse(s)) for role, of in entry.added.items() for s in of],
            {Address.parse(address): by for address, by in entry.drained.items()},
            set(map(Address.parse, entry.removed)),
        )
        for name, entry in msgspec.json.decode(text, type=_File).deployments.items()
    }
