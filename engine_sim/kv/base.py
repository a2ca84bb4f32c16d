"""What an engine asks of its connector."""

import asyncio
import uuid
from typing import Any

from engine_sim import language
from engine_sim.api.validation import Job
from engine_sim.kv.channel import Channel

Params = dict[str, Any]
Loaded = list[language.Context | None]


class Crash(Exception):
    """A worker raised, which ends the whole engine."""


class Dialect:
    # Whether the proxy is told of no peer, so that decoders go to the prefillers' HTTP ports.
    has_fixed_peers = False
    # Whether a request that is aborted during its load keeps its blocks until the load ends.
    outlasts_an_abort = False

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.is_producer = channel.config.role == "prefill"
        self.orphans: set[asyncio.Task[Loaded | None]] = set()

    async def receive(self, job: Job, mishap: str) -> Loaded | None:
        if not self.outlasts_an_abort:
            return await self.load(job, mishap)
        loading = self.channel.in_background(self.load(job, mishap))
        try:
            return await asyncio.shield(loading)
        except asyncio.CancelledError:
            self.orphans.add(loading)
            loading.add_done_callback(self._forget)
            raise

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        """Each sequence's KV from a prefiller; None where the engine is to compute it.

        `mishap` is the kind of the fault that is scripted for this request, if any.
        """
        return None

    async def save(self, job: Job, mishap: str) -> Params | None:
        """Hand on the prompts' KV if that is wanted. Returns the reply's `kv_transfer_params`."""
        return None

    def cached_tokens(self, job: Job) -> int | None:
        """What the prefiller had cached, if the connector passes that on."""
        return None

    def renew(self, waiting: list[Params]) -> None:
        """Lengthen the leases of the requests that wait, if the connector can."""

    async def release(self, params: Params) -> None:
        """Have the prefiller free KV that will not be read, if the connector can."""

    def _forget(self, orphan: asyncio.Task[Loaded | None]) -> None:
        self.orphans.remove(orphan)
        if not orphan.cancelled():
            # No one is left to hear of a failure.
            orphan.exception()


def computed(job: Job) -> list[language.Context]:
    return [context for context in map(language.absorb, job.prompts) for _ in range(job.n)]


def suffixed(engine_id: str) -> str:
    return f"{engine_id}-{uuid.uuid4().hex[:8]}"


def ends_at_once(job: Job, mishap: str) -> bool:
    """Some connectors hand on KV only if the prefill ran to its limit."""
    return mishap == "end_of_text" and not job.ignores_first_end_of_text


def require(params: Params, *keys: str) -> None:
    if missing := [key for key in keys if key not in params]:
        raise Crash(f"KeyError: {missing[0]!r}")
