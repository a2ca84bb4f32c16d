"""The names of ranks, and the ranks that a DP proxy lists in its heartbeat. No I/O."""

from collections.abc import Callable
from typing import NamedTuple

from proxy_core.endpoints.lifecycle import State
from registry.address import Address
from registry.messages import RankReport


class Listing(NamedTuple):
    """A rank as a DP proxy lists it."""

    name: str
    kv_address: Address | None
    shares_port: bool
    build: str  # its digest


def listings_of(report: RankReport) -> list[Listing]:
    if report.state != State.UP or not (address := address_or_none(report.address, Address.parse)):
        return []
    kv_address = address_or_none(report.kv_address)
    return [
        Listing(rank_name(address, dp_rank), kv_address, dp_rank is not None, report.build)
        for dp_rank in dp_ranks(report.dp_size)
    ]


def dp_ranks(dp_size: int) -> list[int | None]:
    return [*range(dp_size)] if dp_size > 1 else [None]


def rank_name(address: Address, dp_rank: int | None) -> str:
    return address.location if dp_rank is None else f"{address.location}/{dp_rank}"


def address_or_none(
    text: str, parse: Callable[[str], Address] = Address.parse_without_path
) -> Address | None:
    try:
        return parse(text)
    except ValueError:
        return None
