"""The headers that get a decode leg to the rank that was reserved for it. No I/O."""

from proxy_core.endpoints.endpoint import Rank
from proxy_core.http import messages as http
from proxy_core.vllm.requests import dp_rank_header


def headers_to_reach(rank: Rank, is_bound: bool) -> http.Headers:
    """With `is_bound`, the KV has been sent to this very rank, and no other will do."""
    if not rank.is_behind_proxy or rank.endpoint.picks_own_ranks:
        return dp_rank_header(rank.dp_rank)
    if is_bound:
        return [(http.REQUIRE_RANK, rank.name.encode()), (http.NO_IDLE, b"1")]
    return [(http.PREFER_RANK, rank.name.encode())]
