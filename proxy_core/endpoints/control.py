"""Calling one control route on many engines, directly or through their DP proxies."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from proxy_core.endpoints.asking import Answer, Asker, Unreachable
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State
from proxy_core.http import paths
from proxy_core.http.decoding import decode_or_none

_PATIENCE_WITH_THE_SILENT = 2.0
_JSON = {"content-type": "application/json"}


class Control(NamedTuple):
    """One order. The family of each engine says where that takes it."""

    path: str  # where a front door takes it
    path_at_node: str  # where a DP proxy takes it, for all its ranks
    timeout: float
    clears_caches: bool = False
    # Whether an engine that is dead has failed. It has nothing to pause, and nothing to profile.
    needs_the_dead: bool = False


RESET_CACHE = Control(
    paths.RESET_PREFIX_CACHE, paths.RESET_PREFIX_CACHE, 30, clears_caches=True, needs_the_dead=True
)
START_PROFILE = Control(paths.START_PROFILE, paths.START_PROFILE, 60)
# An engine answers only when it has written its trace.
STOP_PROFILE = Control(paths.STOP_PROFILE, paths.STOP_PROFILE, 1800)
# A pause may wait for every open request. A DP proxy's own /resume ends a drain.
PAUSE = Control(paths.PAUSE, "/ranks/pause", 3600, clears_caches=True)
UNPAUSE = Control(paths.UNPAUSE, "/ranks/resume", 60)

# Returns the key for an endpoint, or "" for the engines' key.
KeyFor = Callable[[Endpoint], str]


class _Answer(msgspec.Struct):
    success: bool = True
    reasons: dict[str, str] = {}  # a DP proxy gives one for each rank that failed


_ANSWER = msgspec.json.Decoder(_Answer)


async def send(
    endpoint: Endpoint,
    asker: Asker,
    control: Control,
    query: str,
    key: str,
    body: bytes | None = None,
) -> Answer:
    """Return the first answer that is a failure, or else the last. Raises OSError."""
    probes = endpoint.family.probes
    if endpoint.is_node or body:
        path = control.path_at_node if endpoint.is_node else probes.CONTROLS[control.path][0]
        calls = [(paths.with_query(path, query), body)]
    else:
        calls = probes.calls_for(control.path, query, endpoint.traits)
    timeout = control.timeout if endpoint.lifecycle.answers else _PATIENCE_WITH_THE_SILENT
    for target, sent in calls:
        headers = _JSON if sent else {}
        answer = await asker.ask("POST", endpoint.address, target, timeout, sent, key, headers)
        if answer.status != 200:
            break
    return answer


def is_dead(endpoint: Endpoint, error: OSError) -> bool:
    is_refused = isinstance(error, Unreachable) and isinstance(error.__cause__, ConnectionError)
    return is_refused and not endpoint.lifecycle.is_up


def why_turned_away(endpoint: Endpoint, control: Control, status: int) -> str:
    """Return the cause and its cure, if the status says that the order was not even read."""
    _, cure = endpoint.family.probes.CONTROLS[control.path]
    if status == 404:
        return f"it has no such route; {cure}"
    if status in (401, 403) and endpoint.is_node:
        return f"it answered {status}; give both proxies the same --admin-key"
    return f"it answered 403; {cure}" if status == 403 else ""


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
        try:
            status, body, _ = await send(endpoint, asker, control, query, key_for(endpoint))
        except OSError as error:
            return "" if is_dead(endpoint, error) and not control.needs_the_dead else str(error)
        on_answer(endpoint)
        if why := why_turned_away(endpoint, control, status):
            return why
        # Some of a node's ranks may have done it, whatever the node says.
        if control.clears_caches:
            endpoint.forget_caches()
        answer = decode_or_none(_ANSWER, body) or _Answer()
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
