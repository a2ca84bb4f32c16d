"""Calling one of vLLM's control routes on many engines, directly or through their DP proxies."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from proxy_core.endpoints.asking import Asker, Unreachable
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.vllm import probes

_PATIENCE_WITH_THE_SILENT = 2.0
_NEEDS_DEV_MODE = "vLLM needs VLLM_SERVER_DEV_MODE=1"
_NEEDS_PROFILER = "vLLM needs --profiler-config"


class Control(NamedTuple):
    """One control route."""

    path: str
    path_at_node: str  # where a DP proxy takes it, for all its ranks
    timeout: float
    why_missing: str
    clears_caches: bool = False
    # Whether an engine that is dead has failed. It has nothing to pause, and nothing to profile.
    needs_the_dead: bool = False


RESET_CACHE = Control(
    probes.RESET_PREFIX_CACHE, probes.RESET_PREFIX_CACHE, 30, _NEEDS_DEV_MODE, True, True
)
START_PROFILE = Control(probes.START_PROFILE, probes.START_PROFILE, 60, _NEEDS_PROFILER)
# An engine answers only when it has written its trace.
STOP_PROFILE = Control(probes.STOP_PROFILE, probes.STOP_PROFILE, 1800, _NEEDS_PROFILER)
# A pause may wait for every open request. A DP proxy's own /resume ends a drain.
PAUSE = Control(probes.PAUSE, "/ranks/pause", 3600, _NEEDS_DEV_MODE, clears_caches=True)
RESUME = Control(probes.RESUME, "/ranks/resume", 60, _NEEDS_DEV_MODE)

# Returns the key for an endpoint, or "" for the engines' key.
KeyFor = Callable[[Endpoint], str]


class _Answer(msgspec.Struct):
    success: bool = True
    reasons: dict[str, str] = {}  # a DP proxy gives one for each rank that failed


async def tell_all(
    endpoints: Iterable[Endpoint],
    asker: Asker,
    control: Control,
    query: str,
    key_for: KeyFor,
    on_answer: Callable[[Endpoint], None] = lambda _: None,
) -> dict[str, str]:
    """Return the reason for each URL that failed. One that is dead may neither fail nor answer."""

    async def tell(endpoint: Endpoint) -> str:
        path = control.path_at_node if endpoint.is_node else control.path
        target, key = f"{path}?{query}" if query else path, key_for(endpoint)
        timeout = control.timeout if endpoint.lifecycle.answers else _PATIENCE_WITH_THE_SILENT
        try:
            status, body, _ = await asker.post(endpoint.address, target, None, timeout, key)
        except Unreachable as error:
            is_dead = not endpoint.lifecycle.is_up and isinstance(error.__cause__, ConnectionError)
            return "" if is_dead and not control.needs_the_dead else str(error)
        except OSError as error:
            return str(error)
        on_answer(endpoint)
        if status == 404:
            return f"it has no such route; {control.why_missing}"
        # Some of a node's ranks may have done it, whatever the node says.
        if control.clears_caches:
            endpoint.forget_caches()
        answer = _read(body)
        if status in (401, 403) and endpoint.is_node:
            return f"it answered {status}; give both proxies the same --admin-key"
        if status != 200:
            details = "; ".join(f"{rank}: {why}" for rank, why in answer.reasons.items())
            return details[:1000] or f"it answered {status}"
        return "" if answer.success else "it declined, as it does while requests hold blocks"

    # One that has never answered has nothing cached.
    told = [
        one
        for one in endpoints
        if not (control.needs_the_dead and one.lifecycle.health is State.STARTING)
    ]
    failures = await asyncio.gather(*map(tell, told))
    return {one.address.url: why for one, why in zip(told, failures, strict=True) if why}


def _read(body: bytes) -> _Answer:
    try:
        return msgspec.json.decode(body, type=_Answer)
    except (ValueError, RecursionError):
        return _Answer()
