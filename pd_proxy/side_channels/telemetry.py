"""LMCache's reports that KV has been stored, and the requests that wait for them."""

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from quart import Quart, request

from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.family.probes import PROBE_ID
from proxy_core.http.decoding import decode
from proxy_core.server.quart_app import bare_app, client_host, read_body
from registry.hosts import Guard

_PATH = "/api/v1/telemetry"
_MAX_REPORT_BYTES = 2**20
# Engines put prefixes and suffixes around our ids.
_OUR_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


class StoreReport(msgspec.Struct):
    """What one LMCache worker posts."""

    event: str
    request_ids_set: list[str] = []
    world_size: Annotated[int, msgspec.Meta(ge=1)] = 1
    kv_rank: int = 0


_REPORT = msgspec.json.Decoder(StoreReport)


class Reports:
    """Opens when every shard of every prompt of one request has been stored."""

    def __init__(self, prompts: int) -> None:
        self.opened = asyncio.Event()
        self._prompts = prompts
        self._shards: defaultdict[str, set[int]] = defaultdict(set)
        self._stored: set[str] = set()

    def add(self, engine_id: str, report: StoreReport) -> None:
        if 0 <= report.kv_rank < report.world_size:
            self._shards[engine_id].add(report.kv_rank)
        if len(self._shards[engine_id]) >= report.world_size:
            self._stored.add(engine_id)
        if len(self._stored) >= self._prompts:
            self.opened.set()


class Telemetry:
    """Takes LMCache's reports, and opens the gates of the requests that they name."""

    def __init__(self) -> None:
        self._gates: dict[str, Reports] = {}

    def __len__(self) -> int:
        return len(self._gates)

    @contextlib.contextmanager
    def expect(self, request_id: str, prompts: int) -> Iterator[Reports]:
        """Enter this before the prefill is sent: a report can come before the reply."""
        key = request_id.removeprefix(PROBE_ID)
        gate = self._gates[key] = Reports(prompts)
        try:
            yield gate
        finally:
            del self._gates[key]

    def receive(self, report: StoreReport) -> int:
        """Returns how many of the report's ids someone was waiting for."""
        known = 0
        for engine_id in report.request_ids_set if report.event == "request_store_finished" else ():
            if (ours := _OUR_ID.search(engine_id)) and (gate := self._gates.get(ours[0])):
                gate.add(engine_id, report)
                known += 1
        return known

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
