"""How a rank is chosen: filter, score, pick.

1. Filter. The pool keeps the endpoints that are up and serve the model, and `with_room` keeps
   those with a free slot. A policy's `candidates` may narrow the ranks down further.
2. Score. The policy gives every candidate a cost.
3. Pick. The cheapest candidate wins. Among equals it is the least recently picked rank, unless the
   policy sets another `tie_break`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from proxy_core.scheduling.load import BY_TURN, EndpointLoad, R, RankLoad, Reservation


class Demand(NamedTuple):
    """What a policy is told about a request. No one knows yet how long the reply will be."""

    tokens: int = 0  # in its prompt
    # These two are filled in only for a policy that `reads_prefixes`.
    hashes: Sequence[int] = ()
    size: int = 0  # of the prompt's text
    # These two are filled in only for a policy that `weighs_local_prefill`.
    prefiller_seconds: float = 0  # that the best prefiller would take, with its queue
    may_prefill_locally: bool = False
    sequences: int = 1  # each takes a slot


NO_DEMAND = Demand()


class Learner(Protocol):
    """Learns from one request for its policy, as the request goes on."""

    def note_output(self, seconds: float | None) -> None:
        """`seconds` is the decoder's time to the first token, if the reply has shown that."""

    def note_end(self, tokens: int, seconds: float) -> None:
        """The reply is whole. Call this while the request is still reserved on its rank."""


class Policy:
    """Chooses the rank with the lowest cost."""

    reads_prefixes = False
    weighs_local_prefill = False
    # Whether a DP proxy is left to choose among its own ranks.
    picks_only_the_node = False
    # Decides among ranks of equal cost.
    tie_break = BY_TURN

    def __init__(self) -> None:
        self._turns = 0

    def take_over_from(self, other: "Policy") -> None:
        """The ranks remember their last turns, so the count of turns must go on."""
        self._turns = other._turns

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        """Return the ranks to score. Naming only each endpoint's best is faster, if you can."""
        return [rank for endpoint in endpoints for rank in endpoint.choices]

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        """Return what it would cost to send the request to each rank. Less is better."""
        return [0] * len(ranks)

    def pick(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> R:
        """`endpoints` comes from `with_room`, and is not empty. Picking changes no load."""
        if len(ranks := self.candidates(endpoints, demand)) == 1:
            return ranks[0]
        least = min(costs := self.costs(ranks, demand))
        equals = [rank for rank, cost in zip(ranks, costs, strict=True) if cost == least]
        return min(equals, key=self.tie_break)

    def admit(self, endpoints: Sequence[EndpointLoad[Any]], waiting: Sequence[Demand]) -> int:
        """Return the position of the waiting request that gets a free slot. 0 is the oldest."""
        return 0

    def prefills_locally(self, rank: RankLoad, demand: Demand) -> bool:
        """Say whether the decode rank on which the request is reserved should compute its KV."""
        return False

    def observe(self, rank: RankLoad, demand: Demand, is_local: bool) -> Learner | None:
        """The decode leg is being sent. A policy that learns from requests returns a learner."""
        return None

    def charge(self, rank: RankLoad, demand: Demand) -> float:
        """Return how many tokens the request would add to this rank."""
        return demand.tokens

    def reserve(
        self, rank: R, demand: Demand, on_release: Callable[[], None] | None = None
    ) -> Reservation[R]:
        # We record when each rank was picked. A round-robin index would skip ranks, because the
        # eligible ranks differ from request to request.
        self._turns += 1
        rank.take_turn(self._turns)
        tokens = round(self.charge(rank, demand))
        reservation = Reservation(rank, tokens, on_release, demand.sequences)
        self.note_choice(reservation, demand)
        return reservation

    def note_choice(self, reservation: Reservation[R], demand: Demand) -> None:
        """The request has just been reserved."""


def with_room(endpoints: Sequence[EndpointLoad[R]]) -> list[EndpointLoad[R]]:
    """Keep those with a free slot. The nearly full are kept only if there are no others."""
    roomy = [one for one in endpoints if one.roomy or one.find_roomy()]
    return roomy or [one for one in endpoints if one.choices]
