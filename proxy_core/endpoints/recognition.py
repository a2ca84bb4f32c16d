"""Telling from an endpoint's answers which family it is of, and which models it has. No I/O."""

from collections.abc import Sequence

import msgspec

from proxy_core.endpoints.builds import Card
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.family import EngineFamily, traits
from proxy_core.http.decoding import decode_or_none


class _Models(msgspec.Struct):
    data: list[Card]


_MODELS = msgspec.json.Decoder(_Models)


def read_models(body: bytes) -> list[Card] | None:
    said = decode_or_none(_MODELS, body)
    return [card for card in said.data if isinstance(card.get("id"), str)] if said else None


def recognise(endpoint: Endpoint, models: list[Card], families: Sequence[EngineFamily]) -> None:
    """Any other server that speaks the API is taken to be of the first family."""
    owners = [card.get("owned_by") for card in models]
    if owners:
        endpoint.note_family(next((f for f in families if f.probes.OWNER in owners), families[0]))


def recognise_ranks(node: Endpoint, header: str, families: Sequence[EngineFamily]) -> None:
    """Take in what a DP proxy says of its ranks on /health."""
    name, said = traits.from_header(header) or ("", traits.UNKNOWN)
    for family in families:
        if family.name == name:
            node.note_family(family)
            node.note_traits(said)


def describe_ranks(ranks: Sequence[Endpoint]) -> str:
    """Return that header, if they have roles. A DP proxy serves only if all have the same."""
    known = [rank for rank in ranks if rank.is_recognised]
    if not any(rank.traits.role for rank in known):
        return ""
    lacks = frozenset[str]().union(*(rank.traits.lacks for rank in known))
    # Versions and roots are in its builds.
    deltas = {rank.traits.streams_deltas for rank in known}
    agreed = deltas.pop() if len(deltas) == 1 else None
    said = traits.Traits(
        role=known[0].traits.role,
        caches_prefixes=any(rank.traits.caches_prefixes for rank in known),
        streams_deltas=agreed,
        lacks=lacks,
    )
    return said.as_header(known[0].family.name)
