"""The headers that get a decode leg to the rank that was reserved for it. No I/O."""

from pd_proxy.scheduling.matching import build_to_ask_for
from proxy_core.endpoints.endpoint import Rank
from proxy_core.http import messages as http
from proxy_core.vllm.builds import digest
from proxy_core.vllm.requests import dp_rank_header


def build_header(prefiller: Rank, decoder: Rank) -> http.Headers:
    """Have a DP proxy use a rank that can read this prefiller's KV, if its ranks may differ."""
    build = build_to_ask_for(prefiller.endpoint, decoder)
    return [(http.BUILD, digest(build))] if build else []


def headers_to_reach(rank: Rank, is_bound: bool, insists: bool = False) -> http.Headers:
    """With `is_bound`, the KV has been sent to this very rank, and no other will do.

    With `insists`, the rank is named even to a DP proxy that is usually left to pick.
    """
    if not rank.is_behind_proxy or (rank.endpoint.picks_own_ranks and not (is_bound or insists)):
        return dp_rank_header(rank.dp_rank)
    if is_bound:
        return [(http.REQUIRE_RANK, rank.name.encode()), (http.NO_IDLE, b"1")]
    return [(http.PREFER_RANK, rank.name.encode())]
