"""The KV hand-off, from the engines' side.

Like the real connectors, these do not complain when a proxy misuses them: the decoder
answers 200, from the wrong KV.
"""

import time
import uuid
from collections import Counter
from typing import Any, Protocol

import aiohttp

from engine_sim import language
from engine_sim.validation import Job, Refusal

PULL_PATH = "/sim/kv"
_NIXL_KEYS = ("remote_block_ids", "remote_engine_id", "remote_request_id", "remote_host")
_SOMEONE_ELSES_KV = language.absorb(language.tokenize("another client's prompt"))
_BLOCK_TOKENS = 128


class Ledger:
    """The KV that a prefiller holds for decoders. An entry can be read once, within its lease."""

    def __init__(self, lease: float, stats: Counter[str]) -> None:
        self._lease = lease
        self._stats = stats
        self._entries: dict[str, tuple[float, language.Context]] = {}

    def hold(self, key: str, context: language.Context) -> None:
        self._expire()
        self._entries[key] = time.monotonic() + self._lease, context

    def take(self, key: str) -> language.Context | None:
        self._expire()
        if key not in self._entries:
            self._stats["kv_invalid_reads"] += 1
            return None
        return self._entries.pop(key)[1]

    def held(self) -> int:
        self._expire()
        return len(self._entries)

    def _expire(self) -> None:
        now = time.monotonic()
        for key in [key for key, (expiry, _) in self._entries.items() if expiry <= now]:
            del self._entries[key]
            self._stats["kv_expired"] += 1


class Connector(Protocol):
    async def load(self, job: Job) -> list[language.Context] | None:
        """Each sequence's KV from a prefiller, or None if the engine is to compute it."""

    def save(self, job: Job) -> dict[str, Any] | None:
        """Hold the prompts' KV if that is wanted. Returns the reply's `kv_transfer_params`."""


class Nixl:
    def __init__(self, ledger: Ledger, session: aiohttp.ClientSession, host: str, port: int):
        self._ledger = ledger
        self._session = session
        self._identity = {
            "remote_engine_id": str(uuid.uuid4()),
            "remote_host": host,
            "remote_port": port,
        }

    async def load(self, job: Job) -> list[language.Context] | None:
        params = job.kv_params
        if not (params.get("do_remote_prefill") and all(params.get(key) for key in _NIXL_KEYS)):
            return None
        prefiller = f"{params['remote_host']}:{params.get('remote_port')}"
        context = await _pull(self._session, prefiller, str(params["remote_request_id"]))
        # However many sequences there are, they all get the one prompt's KV.
        return [_SOMEONE_ELSES_KV if context is None else context] * (len(job.prompts) * job.n)

    def save(self, job: Job) -> dict[str, Any] | None:
        if not job.kv_params.get("do_remote_decode"):
            return None
        suffix = uuid.uuid4().hex[:8]
        for choice, context in enumerate(computed(job)):
            self._ledger.hold(f"{job.engine_id(choice)}-{suffix}", context)
        length = len(job.prompts[0])
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, 2 + (length - 1) // _BLOCK_TOKENS))],
            "remote_request_id": f"{job.engine_id(0)}-{suffix}",
            **self._identity,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": length,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": 0,
        }


class AscendProducer:
    """Holds every prompt's KV under its engine id."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def load(self, job: Job) -> None:
        return None

    def save(self, job: Job) -> None:
        for choice, context in enumerate(computed(job)):
            self._ledger.hold(job.engine_id(choice), context)


class AscendConsumer:
    """Pulls by engine id from a fixed set of prefillers. It never computes a prompt itself."""

    def __init__(self, session: aiohttp.ClientSession, prefillers: list[str]) -> None:
        self._session = session
        self._prefillers = prefillers

    async def load(self, job: Job) -> list[language.Context]:
        return [await self._find(job.engine_id(i)) for i in range(len(job.prompts) * job.n)]

    def save(self, job: Job) -> None:
        return None

    async def _find(self, key: str) -> language.Context:
        for prefiller in self._prefillers:
            if (context := await _pull(self._session, prefiller, key)) is not None:
                return context
        return _SOMEONE_ELSES_KV


def computed(job: Job) -> list[language.Context]:
    return [context for context in map(language.absorb, job.prompts) for _ in range(job.n)]


async def _pull(session: aiohttp.ClientSession, prefiller: str, key: str) -> int | None:
    try:
        async with session.post(f"http://{prefiller}{PULL_PATH}", json={"key": key}) as response:
            context: int | None = (await response.json())["context"]
            return context
    except (aiohttp.ClientError, TimeoutError):
        raise Refusal("Internal server error", status=500) from None
