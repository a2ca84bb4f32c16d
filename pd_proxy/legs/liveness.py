"""Asking the ranks that have our decode legs whether they step."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import TypeVar

import msgspec

from proxy_core.endpoints.activity import Activity, Liveness
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.liveness import PATH, Ages, Question
from proxy_core.endpoints.prober import Prober
from proxy_core.http.decoding import decode
from proxy_core.relay.leg import Leg
from proxy_core.tasks import spawn
from registry import clock

_AGES = msgspec.json.Decoder(dict[str, Ages])
_SLACK = 2.0  # for a DP proxy to answer

T = TypeVar("T")


class DecodeLeg(msgspec.Struct, frozen=True):
    """An open decode leg, with what is needed to ask its rank about it."""

    decoder: Rank
    leg: Leg
    request_id: str
    is_streamed: bool
    activity: Activity

    @property
    def is_out_of_sight(self) -> bool:
        """Whether it could be running all along, and we would not know."""
        return not (self.is_streamed or self.decoder.has_gauges)


async def liveness_of(
    prober: Prober, endpoint: Endpoint, legs: Sequence[DecodeLeg], within: float
) -> dict[DecodeLeg, Liveness]:
    """Look at the endpoint now. Legs of which it knows nothing are left out."""
    ours = [one for one in legs if one.decoder.endpoint is endpoint]
    if not (ours and endpoint.is_node):
        await prober.look_at(endpoint, within, needs_step=not all(one.is_streamed for one in ours))
        now = clock.now()
        return {one: endpoint.liveness(one.activity, one.leg, one.is_streamed, now) for one in ours}
    question = Question({one.request_id: one.is_streamed for one in ours}, within / 2)
    body, asked_at = msgspec.json.encode(question), clock.now()
    try:
        said = await prober.asker.ask("POST", endpoint.address, PATH, within + _SLACK, body)
        ages = decode(_AGES, said.body)
    except (OSError, ValueError):
        return {}
    return {one: ages[one.request_id].liveness(asked_at) for one in ours if one.request_id in ages}


async def keep_looking(
    interval: Callable[[], float],
    find_due: Callable[[float], Iterable[tuple[Endpoint, T]]],
    look: Callable[[Endpoint, list[T]], Coroutine[None, None, None]],
) -> None:
    """At each interval, look at the endpoints that have something due, but never twice at once."""
    looks: dict[Endpoint, asyncio.Task[None]] = {}
    try:
        while True:
            await asyncio.sleep(interval())
            due: defaultdict[Endpoint, list[T]] = defaultdict(list)
            for endpoint, one in find_due(clock.now()):
                due[endpoint].append(one)
            looks = {endpoint: task for endpoint, task in looks.items() if not task.done()}
            for endpoint in due.keys() - looks:
                looks[endpoint] = spawn(look(endpoint, due[endpoint]))
    finally:
        for task in looks.values():
            task.cancel()
