"""Connectors whose prefiller holds the KV until a decoder pulls it."""

import asyncio
import contextlib

from engine_sim.api.fields import Refusal
from engine_sim.api.validation import Job
from engine_sim.kv.base import (
    Dialect,
    Loaded,
    Params,
    computed,
    ends_at_once,
    require,
    retrieve_exception,
    suffixed,
)
from engine_sim.kv.prefix_cache import SOMEONE_ELSES_KV
from engine_sim.language import Context

_BLOCK_TOKENS = 128
_OFFLOADING_WAIT = 30.0
_TIMER_SLACK = 0.002  # uvloop rounds its clock and its timers to milliseconds


class _Echo(Dialect):
    """A connector whose prefiller returns parameters that the proxy must pass to the decoder."""

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        if not (source := _echoed_source(job.kv_params)):
            return None
        if mishap == "late_read":
            await self.channel.outwait(*source)
        checks = job.version.checks_lease
        deadline = job.kv_params.get("remote_blocks_expiry_time") if checks else None
        # As in vLLM, a read that has begun outlasts an abort, and no release follows it.
        job.kv_params["do_remote_prefill"] = False
        reading = self.channel.in_background(self.channel.pull(*source, deadline=deadline))
        reading.add_done_callback(retrieve_exception)
        context = await asyncio.shield(reading)
        # The parameters name only one prompt's KV, so every sequence gets that same KV.
        return [SOMEONE_ELSES_KV if context is None else context] * job.sequences

    async def release(self, params: Params) -> None:
        if source := _echoed_source(params):
            await self.channel.free(*source)

    def _hold(self, job: Job) -> Params:
        keys = [suffixed(job.engine_id(choice)) for choice in range(job.sequences)]
        for key, context in zip(keys, computed(job), strict=True):
            self.channel.ledger.hold(key, context, job.tag)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, 2 + (len(job.prompts[0]) - 1) // _BLOCK_TOKENS))],
            "remote_request_id": keys[0],
            "remote_engine_id": self.channel.engine_id,
            "remote_host": self.channel.config.host,
            "remote_port": self.channel.port,
        }


class Nixl(_Echo):
    """The `nixl` connector, the only one whose decoder renews the leases of waiting requests."""

    notifies_again = True

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        await self._shake_hands(job.kv_params)
        return await super().load(job, mishap)

    async def release(self, params: Params) -> None:
        # Without a handshake there is no way to tell the prefiller, so its lease runs out.
        with contextlib.suppress(Refusal):
            await self._shake_hands(params)
            await super().release(params)

    async def save(self, job: Job, mishap: str) -> Params | None:
        if not job.kv_params.get("do_remote_decode"):
            return None
        lease = self.channel.config.kv_lease
        # Taken before the lease begins, so that no KV expires before its stated time.
        expiry = asyncio.get_running_loop().time() + lease - _TIMER_SLACK
        params = self._hold(job) | {
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": len(job.prompts[0]),
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": job.cached_tokens,
        }
        if job.version.checks_lease:
            # vLLM rounds down to whole seconds, which would leave nothing of a test's short lease.
            extension = int(lease * 2 // 3) or lease * 2 / 3
            params |= {"remote_blocks_expiry_time": expiry, "remote_lease_extension": extension}
        return params

    def renew(self, waiting: list[Params]) -> None:
        keys: dict[str, list[str]] = {}
        for prefiller, key in filter(None, map(_echoed_source, waiting)):
            keys.setdefault(prefiller, []).append(key)
        for prefiller, its_keys in keys.items():
            self.channel.in_background(self.channel.renew(prefiller, its_keys))

    def cached_tokens(self, job: Job) -> int | None:
        return job.kv_params.get("remote_prefill_cached_tokens")

    async def _shake_hands(self, params: Params) -> None:
        if source := _echoed_source(params):
            await self.channel.shake_hands(source[0], str(params["remote_engine_id"]))


class AscendMooncake(_Echo):
    """The `ascend-mooncake` connector, which keeps KV only if the prefill ran to its limit."""

    async def save(self, job: Job, mishap: str) -> Params | None:
        if not job.kv_params.get("do_remote_decode") or ends_at_once(job, mishap):
            return None
        held = self._hold(job)
        return held | {
            "remote_pcp_size": 1,
            "remote_dcp_size": 1,
            "remote_ptp_size": 1,
            "last_token_id": 0,
            "remote_multi_nodes_meta_mapping": {},
            "num_prompt_blocks": len(held["remote_block_ids"][0]),
            "remote_block_size": _BLOCK_TOKENS,
        }


class AscendSimple(Dialect):
    """The `ascend-simple` connector, which finds KV by the engine's id for the request.

    The decoder never computes a prompt itself, so missing KV produces the wrong text.
    """

    has_fixed_peers = True

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        if self.is_producer:
            return None
        return [await self._find(job.engine_id(choice)) for choice in range(job.sequences)]

    async def save(self, job: Job, mishap: str) -> None:
        for choice, context in enumerate(computed(job) if self.is_producer else ()):
            self.channel.ledger.hold(job.engine_id(choice), context, job.tag)

    async def _find(self, key: str) -> Context:
        for prefiller in self.channel.config.kv_sources:
            if (context := await self.channel.pull(prefiller, key)) is not None:
                return context
        return SOMEONE_ELSES_KV


class Mooncake(Dialect):
    """The `mooncake` connector, which finds KV by the request's `transfer_id`.

    The decoder asks the prefiller's bootstrap server which rank has the `remote_engine_id`, and
    pulls from that rank.
    """

    outlasts_an_abort = True

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        params = job.kv_params
        if not params.get("do_remote_prefill"):
            return None
        require(params, "remote_engine_id", "remote_bootstrap_addr", "transfer_id")
        worker = await self._worker(params)
        return [await self.channel.pull(worker, params["transfer_id"], None)] * job.sequences

    async def release(self, params: Params) -> None:
        # The prefill may still be running, so the prefiller waits up to one lease for the KV.
        with contextlib.suppress(Refusal, KeyError):
            worker = await self._worker(params)
            await self.channel.free(worker, params["transfer_id"], self.channel.config.kv_lease)

    async def _worker(self, params: Params) -> str:
        ranks = await self.channel.call(f"{params['remote_bootstrap_addr']}/query")
        for rank in ranks.values():
            if rank["engine_id"] == params["remote_engine_id"]:
                return str(rank["worker_addr"]["0"]["0"]).removeprefix("tcp://")
        raise Refusal("Internal server error", status=500)

    async def save(self, job: Job, mishap: str) -> None:
        params = job.kv_params
        wanted = params.get("do_remote_decode") and params.get("transfer_id")
        if wanted and not ends_at_once(job, mishap):
            self.channel.ledger.hold(params["transfer_id"], computed(job)[0], job.tag)


class Offloading(Dialect):
    """The `offloading` connector, which finds KV by the `kv_request_id` given to both engines."""

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        if not (peer := offloading_peer(job, "remote_prefiller")):
            return None
        key = job.kv_params["remote_prefiller"]["kv_request_id"]
        return [await self.channel.pull(peer, key, _OFFLOADING_WAIT)] * job.sequences

    async def save(self, job: Job, mishap: str) -> None:
        if key := (job.kv_params.get("remote_decoder") or {}).get("kv_request_id"):
            self.channel.ledger.hold(key, computed(job)[0], job.tag)


def _echoed_source(params: Params) -> tuple[str, str] | None:
    """Return the address of the prefiller's side channel, and the key of the KV there."""
    needed = ("remote_block_ids", "remote_engine_id", "remote_request_id", "remote_host")
    if not (params.get("do_remote_prefill") and all(params.get(key) for key in needed)):
        return None
    return f"{params['remote_host']}:{params.get('remote_port')}", str(params["remote_request_id"])


def offloading_peer(job: Job, role: str) -> str:
    """Return the address, or "" for incomplete parameters, which the real connector ignores."""
    source = job.kv_params.get(role) or {}
    if not all(source.get(key) for key in ("kv_request_id", "remote_host", "remote_port")):
        return ""
    return f"{source['remote_host']}:{source['remote_port']}"
