"""Reading SGLang's `/v1/loads`, which is a fiftieth of the size of its `/metrics`."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from proxy_core.family.gauges import Expiries, Gauges, PromptTokens, WorkGauges
from proxy_core.http.decoding import decode_or_none

_Count = Annotated[float, msgspec.Meta(ge=0, le=2**53)]


class _HandOffs(msgspec.Struct):
    mode: str = ""
    decode_transfer_queue_reqs: _Count = 0


class _Load(msgspec.Struct):
    dp_rank: Annotated[int, msgspec.Meta(ge=0)] = 0
    num_running_reqs: _Count = 0
    num_waiting_reqs: _Count = 0
    max_total_num_tokens: _Count = 0
    token_usage: _Count = 0
    decode_moments: list[_Count] | None = None  # the first is the count of decode steps
    disaggregation: _HandOffs | None = None

    @property
    def waiting_for_room(self) -> float:
        """A request whose KV is arriving has its room."""
        arriving = self.disaggregation.decode_transfer_queue_reqs if self.disaggregation else 0
        return max(0, self.num_waiting_reqs - arriving)


class _Page(msgspec.Struct):
    loads: list[_Load]


_PAGE = msgspec.json.Decoder(_Page)


class Loads:
    """One page, parsed once."""

    is_asleep = False
    expiries: Expiries | None = None

    def __init__(self, page: bytes) -> None:
        loads = self._loads = said.loads if (said := decode_or_none(_PAGE, page)) else []
        self.has_gauges = bool(loads)
        # A rank that has just started may be missing.
        self.rank_count = max((one.dp_rank + 1 for one in loads), default=0)
        modes = {one.disaggregation.mode for one in loads if one.disaggregation}
        self.role = min(modes & {"prefill", "decode"}, default="")

    def gauges(self, ranks: int) -> list[Gauges]:
        return [_fullest(loads) if loads else Gauges() for loads in self._by_rank(ranks)]

    def work(self, ranks: int) -> list[WorkGauges]:
        unknown = WorkGauges(None, None, None)
        return [_sum(loads) if loads else unknown for loads in self._by_rank(ranks)]

    def prompt_tokens(self, ranks: int) -> dict[int, PromptTokens]:
        return {}  # its decoders cannot prefill, so there is nothing to tell apart

    def _by_rank(self, ranks: int) -> list[list[_Load]]:
        by_rank: list[list[_Load]] = [[] for _ in range(ranks)]
        for load in self._loads:
            by_rank[load.dp_rank % ranks].append(load)
        return by_rank


def _fullest(loads: Sequence[_Load]) -> Gauges:
    return Gauges(
        waiting=max(one.waiting_for_room for one in loads),
        kv_use=max(one.token_usage for one in loads),
        kv_capacity=max(one.max_total_num_tokens for one in loads),
        running=max(one.num_running_reqs for one in loads),
        has_kv_use=True,
    )


def _sum(loads: Sequence[_Load]) -> WorkGauges:
    # Each step makes at least one token, and we only look at whether the count has risen.
    return WorkGauges(
        tokens=sum(one.decode_moments[0] for one in loads if one.decode_moments),
        running=sum(one.num_running_reqs for one in loads),
        waiting=sum(one.num_waiting_reqs for one in loads),
    )
