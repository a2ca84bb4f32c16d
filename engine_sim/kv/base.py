"""The interface between a simulated rank and its KV connector."""

import asyncio
import uuid
from typing import Any

from engine_sim import language
from engine_sim.api.validation import Job
from engine_sim.kv.channel import Channel

Params = dict[str, Any]
Loaded = list[language.Context | None]


class Crash(Exception):
    """A real worker would raise an exception here, which kills the whole engine."""


class Dialect:
    """The base class of the simulated connectors, which by itself transfers no KV."""

    # True if requests name no prefiller. A decoder then looks for KV on the HTTP ports of the
    # prefillers in `Config.kv_sources`.
    has_fixed_peers = False
    # True if a request that is aborted while it loads KV keeps its blocks until the load ends.
    outlasts_an_abort = False
    # True if a running request that is not streamed notifies its prefiller again if it is aborted.
    notifies_again = False
    has_prefix_cache = True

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
            loading.add_done_callback(self.orphans.remove)
            loading.add_done_callback(retrieve_exception)
            raise

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        """Fetch each sequence's KV from a prefiller. None means that the engine must compute it.

        `mishap` is the kind of the fault that was injected into this request, if any.
        """
        return None

    async def save(self, job: Job, mishap: str) -> Params | None:
        """Offer the KV to a decoder, if required, and return the reply's `kv_transfer_params`."""
        return None

    def cached_tokens(self, job: Job) -> int | None:
        """Return the prefiller's count of cached tokens, if the connector passes it on."""
        return None

    def renew(self, waiting: list[Params]) -> None:
        """Extend the KV leases of the waiting requests, if the connector supports that."""

    async def release(self, params: Params) -> None:
        """Tell the prefiller to free KV that will not be read, if the connector supports that."""


def retrieve_exception(task: asyncio.Task[Any]) -> None:
    """The task's request may be gone, and asyncio would log an exception that nobody has read."""
    if not task.cancelled():
        task.exception()


def computed(job: Job) -> list[language.Context]:
    """Return the correct KV for each sequence of the request."""
    contexts = [language.context_of(prompt, job.weights_version) for prompt in job.prompts]
    return [context for context in contexts for _ in range(job.n)]


def suffixed(engine_id: str) -> str:
    return f"{engine_id}-{uuid.uuid4().hex[:8]}"


def ends_at_once(job: Job, mishap: str) -> bool:
    """Whether the prefill stops at an end-of-text token, so that Mooncake drops its KV."""
    return mishap == "end_of_text" and not job.ignores_first_end_of_text


def require(params: Params, *keys: str) -> None:
    if missing := [key for key in keys if key not in params]:
        raise Crash(f"KeyError: {missing[0]!r}")
