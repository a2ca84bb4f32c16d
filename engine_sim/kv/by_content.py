"""Connectors that look KV up by the prompt's content. On a miss, the decoder computes the KV."""

import asyncio
from collections.abc import Sequence

from engine_sim.api.validation import Job
from engine_sim.kv.base import Dialect, Loaded, computed, suffixed
from engine_sim.kv.pull import offloading_peer
from engine_sim.language import Context, absorb

_SHARD_STORE_TIME = 0.01


class _ByContent(Dialect):
    """A connector that stores the KV of every prompt, where other ranks can look it up."""

    honours_salt = True

    async def save(self, job: Job, mishap: str) -> None:
        for choice, context in enumerate(computed(job)):
            self.channel.store.add(self._key(job, choice), context)

    def _key(self, job: Job, choice: int) -> str:
        return f"{absorb(job.prompt_of(choice))} {job.cache_salt if self.honours_salt else ''}"

    async def _find_all(self, job: Job, peers: Sequence[str]) -> Loaded:
        return [await self._find(self._key(job, choice), peers) for choice in range(job.sequences)]

    async def _find(self, key: str, peers: Sequence[str]) -> Context | None:
        for peer in peers:
            if (context := await self.channel.look_up(peer, key)) is not None:
                return context
        return None


class OffloadingP2p(_ByContent):
    """The `offloading-p2p` connector, which looks KV up on the engine that the request names."""

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        peer = offloading_peer(job, "remote_kv_source")
        return await self._find_all(job, [peer]) if peer else None


class SharedStorage(_ByContent):
    """The `shared-storage` connector, which looks KV up on every configured prefiller."""

    has_fixed_peers = True
    honours_salt = False

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        return await self._find_all(job, self.channel.config.kv_sources)


class LmCache(SharedStorage):
    """The `lmcache` connector, whose prefiller stores KV after it has replied.

    It stores one shard of one sequence at a time, and reports each shard to the telemetry URL.
    """

    honours_salt = True

    async def save(self, job: Job, mishap: str) -> None:
        if self.is_producer:
            self.channel.in_background(self._store(job, mishap))

    async def _store(self, job: Job, mishap: str) -> None:
        config = self.channel.config
        copies = {"no_signal": 0, "repeat_signal": 3}.get(mishap, 1)
        for choice, context in enumerate(computed(job)):
            report = {
                "event": "request_store_finished",
                "request_ids_set": [suffixed(job.engine_id(choice))],
                "model_name": config.model,
                "world_size": config.kv_shards,
            }
            for shard in range(config.kv_shards):
                await asyncio.sleep(_SHARD_STORE_TIME)
                if shard == config.kv_shards - 1:
                    self.channel.store.add(self._key(job, choice), context)
                for _ in range(copies):
                    await self.channel.tell(config.telemetry_url, report | {"kv_rank": shard})
