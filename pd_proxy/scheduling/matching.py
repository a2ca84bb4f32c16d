"""Which prefillers and decoders suit a request, and each other. No I/O.

Engines in one deployment can differ, as they do during a rolling upgrade. Both legs of a request
must have the same revision. Among such pairs, these rules apply in order:

1. Both engines have room for the request. If no pair has, the longest contexts are tried.
2. Neither has failed this request, or is ejected.
3. A stream that is resumed stays with the model that began it.
4. The two have the same model root, and then the same version of vLLM.
5. Neither is the last that has failed this request. One that failed earlier may be back by now.

A stream that we have suspended was healthy. So rule 3 comes first for it, and it may even use a
drained engine if there is no other.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import ProxyError, StartOver
from proxy_core.vllm.builds import are_alike, likeness
from registry.messages import Build


class Need(NamedTuple):
    """Which endpoints will do for a request, and how it may wait for one.

    Waiting requests with equal needs are looked at once, so each field takes few values.
    """

    model: str
    avoid: frozenset[Endpoint] = frozenset()  # unless there is no other
    failed_last: frozenset[Endpoint] = frozenset()  # among those to avoid
    is_retry: bool = False  # then it has waited its turn once, and goes first
    patience: float = 0  # how long it waits in an outage, if longer than --outage-grace
    lengths: tuple[float, float] = (0, 0)  # of the context that a prefiller and a decoder need
    began_on: frozenset[Build] = frozenset()  # the decoder of a stream that is being resumed
    is_suspended: bool = False  # we have cut that stream ourselves
    needs_prefiller: bool = False
    decoder: Endpoint | None = None  # the one that a prefiller must suit
    can_start_over: bool = True  # no engine has the request yet


class _Kind(NamedTuple):
    """All that tells one endpoint from another here."""

    build: Build
    max_model_len: float
    is_trusted: bool


class _Fit(NamedTuple):
    """How well a pair follows each rule. More is better."""

    room: float
    trusted: int
    carries_on: bool
    likeness: tuple[bool, bool]


class Matching:
    """Narrows the endpoints that serve a model down to the best for one request."""

    def __init__(self, prefillers: Pool, decoders: Pool) -> None:
        self._prefillers, self._decoders = prefillers, decoders
        self._is_uniform: bool | None = None
        self._lengths: list[float] = []

    def forget(self) -> None:
        """Call this when an endpoint has come or gone, or may have another build or length."""
        self._is_uniform = None

    @property
    def is_uniform(self) -> bool:
        """Whether any engine is as good as any other, which spares a request all the rest."""
        if self._is_uniform is None:
            pools = self._prefillers, self._decoders
            endpoints = [e for pool in pools for e in (*pool.endpoints.values(), *pool.dropped)]
            self._lengths = sorted({endpoint.max_model_len for endpoint in endpoints})
            builds = {build for endpoint in endpoints for build in endpoint.builds}
            self._is_uniform = len(builds) <= 1 and len(self._lengths) <= 1
        return self._is_uniform

    def shortest_for(self, length: float) -> float:
        """Round a request's length up to some engine's, or down to the longest."""
        lengths = [0] if self.is_uniform else self._lengths
        return lengths[min(bisect.bisect_left(lengths, length), len(lengths) - 1)]

    def suitable(self, pool: Pool, need: Need) -> list[Endpoint]:
        """Raises StartOver if the request had better give up its decoder for another."""
        best = self._best_fits(pool, need)
        if not need.failed_last:
            return best
        return [endpoint for endpoint in best if endpoint not in need.failed_last] or best

    def can_carry_on(self, need: Need) -> bool:
        """Say whether engines that are on duty could continue a stream just as it began."""
        prefillers = [one for one in self._prefillers.serving(need.model) if _has_model(one, need)]
        has_room = any(one.max_model_len >= need.lengths[0] for one in prefillers)
        if not has_room and (prefillers or need.needs_prefiller):
            return False
        decoders = self._decoders.serving(need.model)
        return any(_has_model(e, need) and e.max_model_len >= need.lengths[1] for e in decoders)

    def outage(self, pool: Pool, need: Need) -> ProxyError:
        """Return the error for a request that no endpoint suits."""
        if pool.why_empty(need.model):
            return pool.outage(need.model)
        return ProxyError(503, "no prefiller that is up has the same revision as a decoder")

    def has_prefiller(self, need: Need, decoder: Endpoint) -> bool:
        prefillers = self._prefillers.serving_or_dropped(need.model)
        return any(share_a_revision(one, decoder) for one in prefillers)

    def is_odd_one_out(self, need: Need, decoder: Endpoint) -> bool:
        """Say whether some decoder has a prefiller of its own build, and this one has none."""
        if self.is_uniform:
            return False
        prefillers = {one.builds: one for one in self._prefillers.serving(need.model)}.values()
        if any(can_exchange_kv(one, decoder) for one in prefillers):
            return False
        decoders = {one.builds: one for one in self._decoders.serving(need.model)}.values()
        return any(can_exchange_kv(one, other) for one in prefillers for other in decoders)

    def _best_fits(self, pool: Pool, need: Need) -> list[Endpoint]:
        if self.is_uniform:
            return pool.eligible(need.model, need.avoid) or self._for_suspended(pool, need)
        fits_of = self._fits_of_prefillers if pool is self._prefillers else self._fits_of_decoders
        kinds = _by_kind(self._for_suspended(pool, need) or pool.serving(need.model), need)
        if not (fits := fits_of(kinds, need)):
            kinds = _by_kind(pool.still_up(need.model), need)
            fits = fits_of(kinds, need)
        best = max(fits.values(), default=None)
        chosen = (endpoint for kind, fit in fits.items() if fit == best for endpoint in kinds[kind])
        return list(dict.fromkeys(chosen))

    def _for_suspended(self, pool: Pool, need: Need) -> list[Endpoint]:
        if not need.is_suspended:
            return []
        length = need.lengths[pool is self._decoders]
        for members in (pool.serving, pool.still_up, pool.drained):
            with_room = (one for one in members(need.model) if one.max_model_len >= length)
            if able := [one for one in with_room if _has_model(one, need)]:
                return able
        return []

    def _serving(self, pool: Pool, need: Need) -> list[Endpoint]:
        return self._for_suspended(pool, need) or pool.serving_or_dropped(need.model)

    def _fits_of_decoders(
        self, kinds: dict[_Kind, list[Endpoint]], need: Need
    ) -> dict[_Kind, _Fit]:
        prefillers = _by_kind(self._serving(self._prefillers, need), need)
        fits = {}
        for kind in kinds:
            pairs = [_fit(one, kind, need) for one in prefillers if _may_pair(one, kind)]
            # Without any prefiller, the request waits for one in the prefill queue.
            if pairs or not (need.needs_prefiller and prefillers):
                fits[kind] = max(pairs, default=None) or _fit(None, kind, need)
        return fits

    def _fits_of_prefillers(
        self, kinds: dict[_Kind, list[Endpoint]], need: Need
    ) -> dict[_Kind, _Fit]:
        if not need.decoder:
            return {kind: _fit(None, kind, need) for kind in kinds}
        ours, fits = _by_kind([need.decoder], need), {}
        for kind in kinds:
            if pairs := [_fit(kind, one, need) for one in ours if _may_pair(kind, one)]:
                fits[kind] = max(pairs)
        # The decoder's partner may have gone since the decoder was chosen.
        best = max(fits.values(), default=None)
        if kinds and need.can_start_over and not (best and all(best.likeness)):
            others = _by_kind(self._serving(self._decoders, need), need)
            if any(not best or fit > best for fit in self._fits_of_decoders(others, need).values()):
                raise StartOver
        return fits


def share_a_revision(prefiller: Endpoint, decoder: Endpoint) -> bool:
    return any(
        one.revision == other.revision for one in prefiller.builds for other in decoder.builds
    )


def can_exchange_kv(prefiller: Endpoint, decoder: Endpoint) -> bool:
    """Say whether nothing that we know speaks against it."""
    return any(are_alike(one, other) for one in prefiller.builds for other in decoder.builds)


def build_to_ask_for(prefiller: Endpoint, decoder: Rank) -> Build | None:
    """Choose among the builds of a DP proxy's ranks, as its heartbeat names them."""
    node = decoder.endpoint
    # An independent rank of another build can come up at any moment.
    if not (node.heartbeat and len(node.heartbeat.builds) > (not node.is_independent)):
        return None

    def fit(build: Build) -> tuple[bool, tuple[bool, bool]]:
        revision = node.spec.revision or build.revision
        return max((revision == one.revision, likeness(one, build)) for one in prefiller.builds)

    return max(node.heartbeat.builds, key=fit)


def _by_kind(endpoints: list[Endpoint], need: Need) -> dict[_Kind, list[Endpoint]]:
    kinds = defaultdict(list)
    for endpoint in endpoints:
        is_trusted = endpoint not in need.avoid and not endpoint.lifecycle.is_ejected
        for build in endpoint.builds:
            kinds[_Kind(build, endpoint.max_model_len, is_trusted)].append(endpoint)
    return kinds


def _is_same_model(one: Build, other: Build) -> bool:
    return one.revision == other.revision and likeness(one, other)[0]


def _has_model(endpoint: Endpoint, need: Need) -> bool:
    """Say whether all of its ranks are sure to have the weights with which the stream began."""
    return all(_is_same_model(one, other) for one in endpoint.builds for other in need.began_on)


def _may_pair(prefiller: _Kind, decoder: _Kind) -> bool:
    return prefiller.build.revision == decoder.build.revision


def _fit(prefiller: _Kind | None, decoder: _Kind, need: Need) -> _Fit:
    """Without a prefiller, the decoder serves alone."""
    room = min(decoder.max_model_len, need.lengths[1])
    if prefiller and prefiller.max_model_len < need.lengths[0]:
        room = min(room, prefiller.max_model_len)
    ours = decoder.build
    carries_on = any(_is_same_model(one, ours) for one in need.began_on)
    if not prefiller:
        return _Fit(room, decoder.is_trusted, carries_on, (True, True))
    trusted = prefiller.is_trusted + decoder.is_trusted
    return _Fit(room, trusted, carries_on, likeness(prefiller.build, ours))
