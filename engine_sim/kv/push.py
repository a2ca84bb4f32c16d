"""Connectors whose prefiller pushes the KV to a decoder. The decoder waits with no timeout."""

import re

from engine_sim.api.validation import Job
from engine_sim.kv.base import Crash, Dialect, Loaded, computed, require

_DECODE_ADDRESS = re.compile(r"___decode_addr_(.*:\d+)")
_PREFILL_ADDRESS = re.compile(r"___prefill_addr_(.*:\d+)___")


class AscendLayerwise(Dialect):
    """The `ascend-layerwise` connector, whose decoder calls the proxy to say where KV must go."""

    outlasts_an_abort = True

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        if not job.kv_params.get("do_remote_prefill"):
            return None
        copies = {"no_signal": 0, "repeat_signal": 3}.get(mishap, 1)
        keys = [job.engine_id(choice) for choice in range(job.sequences)]
        for key in keys * copies:
            url = job.kv_params.get("metaserver", "")
            self.channel.in_background(self.channel.tell(url, self._allocation(key)))
        return [await self.channel.ledger.take(key, wait=None) for key in keys]

    async def save(self, job: Job, mishap: str) -> None:
        params = job.kv_params
        if not params.get("do_remote_decode"):
            return
        require(params, "remote_cached_tokens", "remote_block_ids", "remote_host", "remote_port")
        decoder = f"{params['remote_host']}:{params['remote_port']}"
        for choice, context in enumerate(computed(job)):
            await self.channel.push(decoder, job.engine_id(choice), context)

    def _allocation(self, engine_id: str) -> dict[str, object]:
        return {
            "token_ids": [],
            "request_id": engine_id,
            "do_remote_prefill": False,
            "do_remote_decode": True,
            "remote_block_ids": [[3, 4]],
            "remote_block_size": [128],
            "remote_engine_id": self.channel.engine_id,
            "remote_host": self.channel.config.host,
            "remote_port": self.channel.port,
            "remote_tp_size": 1,
            "remote_pcp_size": 1,
            "remote_dcp_size": 1,
            "remote_cached_tokens": 0,
        }


class P2pNccl(Dialect):
    """The `p2p-nccl` connector, which reads both engines' addresses from the request id."""

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        if self.is_producer:
            return None
        keys = [job.engine_id(choice) for choice in range(job.sequences)]
        return [
            await self.channel.ledger.take(f"{key} from {_peer(_PREFILL_ADDRESS, key)}", wait=None)
            for key in keys
        ]

    async def save(self, job: Job, mishap: str) -> None:
        for choice, context in enumerate(computed(job) if self.is_producer else ()):
            key = job.engine_id(choice)
            decoder = _peer(_DECODE_ADDRESS, key)
            await self.channel.push(decoder, f"{key} from {self.channel.address}", context)


def _peer(pattern: re.Pattern[str], engine_id: str) -> str:
    if not (match := pattern.search(engine_id)):
        raise Crash(f"the id {engine_id} has no peer's address")
    return match[1]
