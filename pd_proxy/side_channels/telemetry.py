"""LMCache's reports that KV has been stored, and the requests that wait for them.

LMCache posts to one fixed URL. So a worker passes on to all others what it was not waiting for.
"""

import asyncio
import contextlib
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from quart import Quart, request

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Topic
from pd_proxy.doors.touch import Touch
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.family.probes import PROBE_ID
from proxy_core.http.decoding import decode
from proxy_core.server.quart_app import bare_app, client_host, read_body
from registry import clock
from registry.hosts import Guard

_PATH = "/api/v1/telemetry"
_MAX_REPORT_BYTES = 2**20
# Engines put prefixes and suffixes around our ids.
_OUR_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
_MOST_PASSED_ON = 10_000  # ids in a second
_LARGEST_WORLD = 2**16
_POLL = 0.05
# Without the store we wait twice as long as the slowest recent reports took, and at least this.
_SHORTEST_WAIT = 0.25
_FADING = 0.98


class StoreReport(msgspec.Struct):
    """What one LMCache worker posts."""

    event: str
    request_ids_set: list[str] = []
    world_size: Annotated[int, msgspec.Meta(ge=1)] = 1
    kv_rank: int = 0


_REPORT = msgspec.json.Decoder(StoreReport)


class Shard(msgspec.Struct, frozen=True, array_like=True):
    """One part of one prompt's KV has been stored. A reader of this can forge no report."""

    request: bytes  # a digest of our id
    prompt: bytes  # a digest of the engine's
    kv_rank: int
    world_size: int

    @property
    def is_valid(self) -> bool:
        return 0 <= self.kv_rank < self.world_size <= _LARGEST_WORLD


_SHARDS = Topic("stored_shards", list[Shard])


class Reports:
    """Opens when every shard of every prompt of one request has been stored."""

    def __init__(self, prompts: int) -> None:
        self.opened = asyncio.Event()
        self._prompts = prompts
        self._shards: defaultdict[bytes, set[int]] = defaultdict(set)
        self._stored: set[bytes] = set()

    def add(self, shard: Shard) -> None:
        self._shards[shard.prompt].add(shard.kv_rank)
        if len(self._shards[shard.prompt]) >= shard.world_size:
            self._stored.add(shard.prompt)
        if len(self._stored) >= self._prompts:
            self.opened.set()


class Telemetry:
    """Takes LMCache's reports, and opens the gates of the requests that they name."""

    _doors: Doors | None = None

    def __init__(self) -> None:
        self._gates: dict[bytes, Reports] = {}
        self._slowest = 0.0  # of the recent waits that ended with the reports
        self._second_began, self._room = -math.inf, 0

    def __len__(self) -> int:
        return len(self._gates)

    def share(self, doors: Doors) -> None:
        self._doors = doors
        doors.listen(_SHARDS, self._hear)

    @contextlib.contextmanager
    def expect(self, request_id: str, prompts: int) -> Iterator[Reports]:
        """Enter this before the prefill is sent: a report can come before the reply."""
        key = _digest(request_id.removeprefix(PROBE_ID))
        gate = self._gates[key] = Reports(prompts)
        try:
            yield gate
        finally:
            del self._gates[key]

    async def is_overdue(self, reports: Reports, patience: float) -> bool:
        """Wait for them. Return True only if we would have got them, had they been sent in time."""
        began = clock.now()
        while not reports.opened.is_set():
            waited, is_in_touch = clock.now() - began, self._is_in_touch_since(began)
            # They may have gone to another door. A decoder computes whatever it does not find.
            if not is_in_touch and waited >= max(_SHORTEST_WAIT, 2 * self._slowest):
                return False
            if waited >= patience:
                return is_in_touch
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reports.opened.wait(), _POLL if self._doors else patience)
        self._slowest = max(_FADING * self._slowest, clock.now() - began)
        return False

    def receive(self, report: StoreReport) -> int:
        """Returns how many of the report's ids this worker was waiting for."""
        is_news = report.event == "request_store_finished"
        shards = [
            Shard(_digest(ours[0]), _digest(engine_id), report.kv_rank, report.world_size)
            for engine_id in (report.request_ids_set if is_news else ())
            if (ours := _OUR_ID.search(engine_id))
        ]
        unknown = self._take(shards)
        if unknown and self._doors:
            self._pass_on(self._doors, unknown, clock.now())
        return len(shards) - len(unknown)

    def _take(self, shards: list[Shard]) -> list[Shard]:
        """Return those that no request here waits for."""
        unknown = []
        for shard in shards:
            if not (gate := self._gates.get(shard.request)):
                unknown.append(shard)
            elif shard.is_valid:
                gate.add(shard)
        return unknown

    def _pass_on(self, doors: Doors, shards: list[Shard], now: float) -> None:
        if now > self._second_began + 1:
            self._second_began, self._room = now, _MOST_PASSED_ON
        if shards := [one for one in shards if one.is_valid][: self._room]:
            self._room -= len(shards)
            doors.send(_SHARDS, shards)
            doors.hurry()

    def _hear(self, worker: Worker, shards: list[Shard]) -> None:
        self._take(shards)

    def _is_in_touch_since(self, moment: float) -> bool:
        if not (doors := self._doors):
            return True
        is_current = doors.touch(clock.now()) is Touch.CURRENT
        return is_current and doors.view.contact.current_since <= moment

    def close(self) -> None:
        for gate in self._gates.values():
            gate.opened.set()

    def app(self, guard: Guard, request_timeout: float) -> Quart:
        app = bare_app()
        admission = Admission(_MAX_REPORT_BYTES, 64 * _MAX_REPORT_BYTES, request_timeout)

        @app.post(_PATH)
        async def telemetry() -> dict[str, Any]:
            if not await guard.check_patiently(client_host(request)):
                raise ProxyError(403, "to report from your host, this proxy needs --allow-network")
            try:
                report = decode(_REPORT, await read_body(request, admission))
            except ValueError as error:
                raise ProxyError(400, f"this is not a report: {error}") from None
            total = len(report.request_ids_set)
            return {"status": "ok", "notified": self.receive(report), "total": total}

        return app


def _digest(text: str) -> bytes:
    return hashlib.blake2s(text.encode(errors="replace"), digest_size=12).digest()
