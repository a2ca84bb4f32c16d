"""The headers that get a decode leg to the rank that was reserved for it. No I/O."""

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.http import messages as http
from registry.messages import Build


def build_header(node: Endpoint, build: Build) -> http.Headers:
    """Have a DP proxy use a rank of this build, even if it has had others since it last said."""
    digest = node.build_digests.get(build) if node.names_builds else None
    return [(http.BUILD, digest)] if digest else []


def headers_to_reach(rank: Rank, is_bound: bool, insists: bool = False) -> http.Headers:
    """With `is_bound`, the KV has been sent to this very rank, and no other will do.

    With `insists`, the rank is named even to a DP proxy that is usually left to pick.
    """
    if not rank.is_behind_proxy or (rank.endpoint.picks_own_ranks and not (is_bound or insists)):
        return http.dp_rank_header(rank.dp_rank)
    if is_bound:
        return [(http.REQUIRE_RANK, rank.name.encode()), (http.NO_IDLE, b"1")]
    return [(http.PREFER_RANK, rank.name.encode())]
