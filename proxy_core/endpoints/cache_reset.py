"""Having engines empty their prefix caches."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.prober import Prober
from proxy_core.vllm.probes import RESET_PREFIX_CACHE

_TIMEOUT = 30.0


class _Answer(msgspec.Struct):
    success: bool = True
    reasons: dict[str, str] = {}  # a DP proxy gives one for each rank that failed


async def reset_caches(
    endpoints: Iterable[Endpoint], prober: Prober, query: str, key_for: Callable[[Endpoint], str]
) -> dict[str, str]:
    """Return the reason for each URL that failed. `key_for` may give "" for the engines' key."""

    async def reset(endpoint: Endpoint) -> str:
        try:
            status, body, _ = await prober.asker.post(
                endpoint.address, f"{RESET_PREFIX_CACHE}?{query}", None, _TIMEOUT, key_for(endpoint)
            )
        except OSError as error:
            return str(error)
        if status == 404:
            return "it has no such route; vLLM needs VLLM_SERVER_DEV_MODE=1"
        # Some of a node's ranks may have done it, whatever the node says.
        endpoint.forget_caches()
        answer = _read(body)
        if status != 200:
            details = "; ".join(f"{rank}: {why}" for rank, why in answer.reasons.items())
            return details[:1000] or f"it answered {status}"
        return "" if answer.success else "it declined, as it does while requests hold blocks"

    # One that has never answered has nothing cached.
    started = [one for one in endpoints if one.lifecycle.health is not State.STARTING]
    failures = await asyncio.gather(*map(reset, started))
    return {one.address.url: why for one, why in zip(started, failures, strict=True) if why}


def _read(body: bytes) -> _Answer:
    try:
        return msgspec.json.decode(body, type=_Answer)
    except (ValueError, RecursionError):
        return _Answer()
