"""Which prefillers and decoders suit a request, and each other. No I/O.

Engines in one deployment can differ, as they do during a rolling upgrade. Both legs of a request
must have the same weights, and so must every leg of a stream that is resumed. A decoder that has no
prefiller with its weights computes the prompt itself, if it can. Then these rules apply in order:

1. Both engines have room for the request. If no pair has, the longest contexts are tried.
2. Neither has failed this request, or is ejected.
3. The two have the same model root, and then the same version of vLLM.
4. Neither is the last that has failed this request. One that failed earlier may be back by now.

A stream that we have suspended was healthy, so it may even use a drained engine if there is no
other.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from proxy_core.endpoints.builds import are_alike, have_same_weights, likeness
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import ProxyError, Reason, StartOver
from registry.messages import Build


class Constraints(NamedTuple):
    """Which endpoints will do for a request, and how it may wait for one.

    Waiting requests with equal constraints are looked at once, so each field takes few values.
    """

    model: str
    avoid: frozenset[Endpoint] = frozenset()  # unless there is no other
    failed_last: frozenset[Endpoint] = frozenset()  # among those to avoid
    unable: frozenset[Endpoint] = frozenset()  # they lack an ability that it must have
    is_retry: bool = False  # then it has waited its turn once, and goes first
    patience: float = 0  # how long it waits in an outage, if longer than --outage-grace
    lengths: tuple[float, float] = (0, 0)  # of the context that a prefiller and a decoder need
    began_on: Build | None = None  # the decoder's, for a stream that is being resumed
    is_suspended: bool = False  # we have cut that stream ourselves
    needs_prefiller: bool = False
    decoder_can_prefill: bool = False
    decoder: tuple[Endpoint, Build] | None = None  # the one that a prefiller must suit
    can_start_over: bool = True  # no engine has the request yet


class _Kind(NamedTuple):
    """All that tells one endpoint from another here."""

    build: Build
    max_model_len: float
    is_trusted: bool
    endpoint: Endpoint | None  # only if it must be kept apart from some other


class _Fit(NamedTuple):
    """How well a pair follows each rule. More is better."""

    room: float
    trusted: int
    likeness: tuple[bool, bool]


class Matching:
    """Narrows the endpoints that serve a model down to the best for one request."""

    def __init__(self, prefillers: Pool, decoders: Pool) -> None:
        self._prefillers, self._decoders = prefillers, decoders
        self._is_uniform: bool | None = None
        self._lengths: list[float] = []
        self._apart: dict[tuple[Endpoint, Endpoint], tuple[Epoch, Epoch]] = {}

    def forget(self) -> None:
        """Call this when an endpoint has come or gone, or may have another build or length."""
        self._is_uniform = None

    def keep_apart(self, prefiller: Endpoint, decoder: Endpoint) -> None:
        """This holds until `let_pair`, or until one of the two may have restarted."""
        self._apart[prefiller, decoder] = prefiller.lifecycle.epoch, decoder.lifecycle.epoch
        self.forget()

    def let_pair(self, prefiller: Endpoint, decoder: Endpoint) -> None:
        self._apart.pop((prefiller, decoder), None)
        self.forget()

    def kept_apart(self) -> list[tuple[Endpoint, Endpoint]]:
        return [
            (prefiller, decoder)
            for (prefiller, decoder), epochs in self._apart.items()
            if epochs == (prefiller.lifecycle.epoch, decoder.lifecycle.epoch)
        ]

    @property
    def is_uniform(self) -> bool:
        """Whether any engine is as good as any other, which spares a request all the rest."""
        if self._is_uniform is None:
            pools = self._prefillers, self._decoders
            endpoints = [e for pool in pools for e in (*pool.endpoints.values(), *pool.dropped)]
            self._lengths = sorted({endpoint.max_model_len for endpoint in endpoints})
            builds = {build for endpoint in endpoints for build in endpoint.builds}
            self._is_uniform = (
                len(builds) <= 1 and len(self._lengths) <= 1 and not self.kept_apart()
            )
        return self._is_uniform

    def shortest_for(self, length: float) -> float:
        """Round a request's length up to some engine's, or down to the longest."""
        lengths = [0] if self.is_uniform else self._lengths
        return lengths[min(bisect.bisect_left(lengths, length), len(lengths) - 1)]

    def suitable(self, pool: Pool, constraints: Constraints) -> list[Endpoint]:
        """Raises StartOver if the request had better give up its decoder for another."""
        if self.is_uniform and not (constraints.began_on or constraints.unable):
            best = pool.eligible(constraints.model, constraints.avoid)
        else:
            best = self._best_fits(pool, constraints)
        if not constraints.failed_last:
            return best
        return [endpoint for endpoint in best if endpoint not in constraints.failed_last] or best

    def build_for(self, constraints: Constraints, decoder: Rank) -> Build:
        """Choose the build that is to serve an attempt. A DP proxy's ranks may have several."""
        node = decoder.endpoint
        if len(node.builds) == 1:
            return next(iter(node.builds))
        builds = node.builds_for(constraints.model)
        kinds = {
            kind: [node] for kind in self._by_kind([node], constraints) if kind.build in builds
        }
        if not (fits := self._fits_of_decoders(kinds, constraints)):
            raise StartOver(Reason.OTHER_DECODER)

        def rating(kind: _Kind) -> tuple[_Fit, bool, str]:
            is_its_own = node.build_digests[kind.build] == decoder.build_digest
            return fits[kind], is_its_own, repr(kind.build)

        return max(fits, key=rating).build

    def can_carry_on(self, constraints: Constraints) -> bool:
        """Say whether engines that are on duty could continue a stream just as it began."""
        prefillers = [
            one for one in self._prefillers.serving(constraints.model) if _will_do(one, constraints)
        ]
        has_room = any(one.max_model_len >= constraints.lengths[0] for one in prefillers)
        if not has_room and (prefillers or constraints.needs_prefiller):
            return False
        decoders = self._decoders.serving(constraints.model)
        return any(
            _will_do(e, constraints) and e.max_model_len >= constraints.lengths[1] for e in decoders
        )

    def outage(self, pool: Pool, constraints: Constraints) -> ProxyError:
        """Return the error for a request that no endpoint suits."""
        if pool.why_empty(constraints.model):
            return pool.outage(constraints.model)
        if constraints.began_on:
            why = "no engine that is up has the weights with which it began"
            return ProxyError(502, f"the stream was cut, and could not be resumed: {why}")
        if self.kept_apart():
            return ProxyError(503, "no decoder that is up pulls KV from a prefiller that is up")
        return ProxyError(503, "no prefiller that is up has a decoder's revision and model root")

    def has_prefiller(self, constraints: Constraints, build: Build) -> bool:
        """Say whether a prefiller with these weights is up."""
        prefillers = self._prefillers.serving_or_dropped(constraints.model)
        return any(has_weights(one, build) for one in prefillers)

    def partner_of(self, decoder: Rank, model: str) -> Rank | None:
        prefillers = reversed(self._prefillers.eligible(model))
        return next(
            (one.ranks[0] for one in prefillers if share_weights(one, decoder.endpoint)), None
        )

    def is_odd_one_out(self, constraints: Constraints, build: Build) -> bool:
        """Say whether a decoder of this build should take no KV from the prefillers that are up.

        It is so if they have other weights, or if only other decoders are of a prefiller's build.
        """
        if self.is_uniform:
            return False
        theirs = {one for e in self._serving(self._prefillers, constraints) for one in e.builds}
        if any(are_alike(one, build) for one in theirs):
            return False
        if theirs and not any(have_same_weights(one, build) for one in theirs):
            return True
        others = {one for e in self._decoders.serving(constraints.model) for one in e.builds}
        return any(are_alike(one, other) for one in theirs for other in others)

    def _best_fits(self, pool: Pool, constraints: Constraints) -> list[Endpoint]:
        fits_of = self._fits_of_prefillers if pool is self._prefillers else self._fits_of_decoders
        kinds = self._by_kind(
            self._for_suspended(pool, constraints) or pool.serving(constraints.model), constraints
        )
        if not (fits := fits_of(kinds, constraints)):
            kinds = self._by_kind(pool.still_up(constraints.model), constraints)
            fits = fits_of(kinds, constraints)
        best = max(fits.values(), default=None)
        chosen = (endpoint for kind, fit in fits.items() if fit == best for endpoint in kinds[kind])
        return list(dict.fromkeys(chosen))

    def _for_suspended(self, pool: Pool, constraints: Constraints) -> list[Endpoint]:
        if not constraints.is_suspended:
            return []
        length = constraints.lengths[pool is self._decoders]
        for members in (pool.serving, pool.still_up, pool.drained):
            with_room = (one for one in members(constraints.model) if one.max_model_len >= length)
            if able := [one for one in with_room if _will_do(one, constraints)]:
                return able
        return []

    def _serving(self, pool: Pool, constraints: Constraints) -> list[Endpoint]:
        return self._for_suspended(pool, constraints) or pool.serving_or_dropped(constraints.model)

    def _by_kind(
        self, endpoints: list[Endpoint], constraints: Constraints
    ) -> dict[_Kind, list[Endpoint]]:
        kinds, singled_out = defaultdict(list), {one for pair in self.kept_apart() for one in pair}
        for endpoint in endpoints:
            is_trusted = endpoint not in constraints.avoid and not endpoint.lifecycle.is_ejected
            itself = endpoint if endpoint in singled_out else None
            for build in () if endpoint in constraints.unable else endpoint.builds:
                if not constraints.began_on or have_same_weights(build, constraints.began_on):
                    kinds[_Kind(build, endpoint.max_model_len, is_trusted, itself)].append(endpoint)
        return kinds

    def _pairs(
        self, prefillers: Iterable[_Kind], decoder: _Kind, constraints: Constraints
    ) -> dict[_Kind, _Fit]:
        return {
            one: _fit(one, decoder, constraints)
            for one in prefillers
            if have_same_weights(one.build, decoder.build)
            and (one.endpoint, decoder.endpoint) not in self._apart
        }

    def _fits_of_decoders(
        self, kinds: dict[_Kind, list[Endpoint]], constraints: Constraints
    ) -> dict[_Kind, _Fit]:
        prefillers = self._by_kind(self._serving(self._prefillers, constraints), constraints)
        labels = {one.build.revision for one in prefillers}
        fits = {}
        for kind in kinds:
            alone = _fit(None, kind, constraints)
            if pairs := self._pairs(prefillers, kind, constraints):
                fits[kind] = max(pairs.values())
            elif constraints.decoder_can_prefill and kind.build.revision in labels:
                fits[kind] = _Fit(alone.room, alone.trusted + 1, (False, False))
            # Without any prefiller, the request waits for one in the prefill queue.
            elif not (constraints.needs_prefiller and prefillers):
                fits[kind] = alone
        return fits

    def _fits_of_prefillers(
        self, kinds: dict[_Kind, list[Endpoint]], constraints: Constraints
    ) -> dict[_Kind, _Fit]:
        if not constraints.decoder:
            return {kind: _fit(None, kind, constraints) for kind in kinds}
        decoder, build = constraints.decoder
        ours = next(
            (one for one in self._by_kind([decoder], constraints) if one.build == build), None
        )
        fits = self._pairs(kinds, ours, constraints) if ours else {}
        # The decoder's partner may have gone since the decoder was chosen.
        best = max(fits.values(), default=None)
        has_choice = kinds or (
            constraints.decoder_can_prefill and self.is_odd_one_out(constraints, build)
        )
        if has_choice and constraints.can_start_over and not (best and all(best.likeness)):
            others = self._by_kind(self._serving(self._decoders, constraints), constraints)
            if any(
                not best or fit > best
                for fit in self._fits_of_decoders(others, constraints).values()
            ):
                raise StartOver(Reason.OTHER_DECODER)
        return fits


def has_weights(endpoint: Endpoint, build: Build) -> bool:
    return any(have_same_weights(one, build) for one in endpoint.builds)


def share_weights(prefiller: Endpoint, decoder: Endpoint) -> bool:
    return any(has_weights(prefiller, build) for build in decoder.builds)


def can_exchange_kv(prefiller: Endpoint, decoder: Endpoint) -> bool:
    """Say whether nothing that we know speaks against it."""
    return any(are_alike(one, other) for one in prefiller.builds for other in decoder.builds)


def build_to_read(prefiller: Endpoint, decoder: Endpoint) -> Build:
    """Return the one of the decoder's builds that is the most likely to read the prefiller's KV."""

    def fit(build: Build) -> tuple[bool, tuple[bool, bool]]:
        return max(
            (have_same_weights(one, build), likeness(one, build)) for one in prefiller.builds
        )

    return max(decoder.builds, key=fit)


def _will_do(endpoint: Endpoint, constraints: Constraints) -> bool:
    return endpoint not in constraints.unable and (
        not constraints.began_on or has_weights(endpoint, constraints.began_on)
    )


def _fit(prefiller: _Kind | None, decoder: _Kind, constraints: Constraints) -> _Fit:
    """Without a prefiller, the decoder serves alone."""
    room = min(decoder.max_model_len, constraints.lengths[1])
    if prefiller and prefiller.max_model_len < constraints.lengths[0]:
        room = min(room, prefiller.max_model_len)
    if not prefiller:
        return _Fit(room, decoder.is_trusted, (True, True))
    trusted = prefiller.is_trusted + decoder.is_trusted
    return _Fit(room, trusted, likeness(prefiller.build, decoder.build))
