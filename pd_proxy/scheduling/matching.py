"""Which prefillers and decoders suit a request, and each other. No I/O.

Engines in one deployment can differ, as they do during a rolling upgrade. Both legs of a request
must have the same weights, and so must every leg of a stream that is resumed. A decoder that has no
prefiller with its weights computes the prompt itself, if it can. Then these rules apply in order:

1. Both engines have room for the request. If no pair has, the longest contexts are tried.
2. Neither has failed this request, or is ejected.
3. The two have the same model root, and then the same version of vLLM.
4. Neither is the last that has failed this request. One that failed earlier may be back by now.

A stream that we have suspended was healthy, so it may even use a drained engine if there is no
other. So may the rest of a split request.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from proxy_core.endpoints.builds import are_alike, have_same_weights, likeness
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import ProxyError, Reason, StartOver
from registry.messages import Build

_UNFINISHED = "one of the request's sequences could not be finished"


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
    began_on: Build | None = None  # the decoder's, for a resumed stream or a further part
    is_suspended: bool = False  # we have cut or restarted it ourselves, to free its slot
    keeps_slot: bool = False  # it could not give way, although its priority should
    is_part: bool = False  # of a split request that has begun
    needs_prefiller: bool = False
    decoder_can_prefill: bool = False
    decoder: tuple[Endpoint, Build] | None = None  # the one that a prefiller must suit
    can_start_over: bool = True  # no engine has the request yet

    @property
    def may_use_drained(self) -> bool:
        return self.is_suspended or self.is_part

    def allow(self, endpoint: Endpoint, length: float = 0) -> bool:
        if endpoint in self.unable or endpoint.max_model_len < length:
            return False
        return not self.began_on or has_weights(endpoint, self.began_on)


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
        self.prefillers, self.decoders = prefillers, decoders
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
            pools = self.prefillers, self.decoders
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
        is_simple, began_on = self.is_uniform and not constraints.unable, constraints.began_on
        best = pool.eligible(constraints.model, constraints.avoid) if is_simple else []
        if not is_simple or (began_on and not (best and has_weights(best[0], began_on))):
            best = _Search(self, constraints).best_in(pool)
        if not constraints.failed_last:
            return best
        return [endpoint for endpoint in best if endpoint not in constraints.failed_last] or best

    def build_for(self, constraints: Constraints, decoder: Rank) -> Build:
        """Choose the build that is to serve an attempt. A DP proxy's ranks may have several."""
        node = decoder.endpoint
        if len(node.builds) == 1:
            return next(iter(node.builds))
        builds = node.builds_for(constraints.model)
        search = _Search(self, constraints)
        kinds = [kind for kind in search.by_kind([node]) if kind.build in builds]
        if not (fits := search.fits_of_decoders(kinds)):
            raise StartOver(Reason.OTHER_DECODER)

        def rating(kind: _Kind) -> tuple[_Fit, bool, str]:
            is_its_own = node.build_digests[kind.build] == decoder.build_digest
            return fits[kind], is_its_own, repr(kind.build)

        return max(fits, key=rating).build

    def can_carry_on(self, constraints: Constraints) -> bool:
        """Say whether engines that are on duty could continue a stream just as it began."""
        model, (of_prefiller, of_decoder) = constraints.model, constraints.lengths
        prefillers = [one for one in self.prefillers.serving(model) if constraints.allow(one)]
        has_room = any(one.max_model_len >= of_prefiller for one in prefillers)
        if not has_room and (prefillers or constraints.needs_prefiller):
            return False
        return any(constraints.allow(one, of_decoder) for one in self.decoders.serving(model))

    def outage(self, pool: Pool, constraints: Constraints) -> ProxyError:
        """Return the error for a request that no endpoint suits."""
        if pool.why_empty(constraints.model):
            return pool.outage(constraints.model)
        if constraints.began_on:
            why = "no engine that is up has the weights with which it began"
            what = "the stream was cut, and could not be resumed"
            return ProxyError(502, f"{_UNFINISHED if constraints.is_part else what}: {why}")
        if self.kept_apart():
            return ProxyError(503, "no decoder that is up pulls KV from a prefiller that is up")
        return ProxyError(503, "no prefiller that is up has a decoder's revision and model root")

    def has_prefiller(self, constraints: Constraints, build: Build) -> bool:
        """Say whether a prefiller with these weights is up."""
        prefillers = self.prefillers.serving_or_dropped(constraints.model)
        return any(has_weights(one, build) for one in prefillers)

    def partner_of(self, decoder: Rank, model: str) -> Rank | None:
        prefillers = reversed(self.prefillers.eligible(model))
        return next(
            (one.ranks[0] for one in prefillers if share_weights(one, decoder.endpoint)), None
        )

    def is_odd_one_out(self, constraints: Constraints, build: Build) -> bool:
        """Say whether a decoder of this build should take no KV from the prefillers that are up.

        It is so if they have other weights, or if only other decoders are of a prefiller's build.
        """
        if self.is_uniform:
            return False
        prefillers = _Search(self, constraints).serving(self.prefillers)
        theirs = {one for endpoint in prefillers for one in endpoint.builds}
        if any(are_alike(one, build) for one in theirs):
            return False
        if theirs and not any(have_same_weights(one, build) for one in theirs):
            return True
        others = {one for e in self.decoders.serving(constraints.model) for one in e.builds}
        return any(are_alike(one, other) for one in theirs for other in others)


@dataclass(slots=True)
class _Search:
    """Applies the rules for one request, among engines that are not all alike."""

    matching: Matching
    wanted: Constraints

    def best_in(self, pool: Pool) -> list[Endpoint]:
        is_decode, model = pool is self.matching.decoders, self.wanted.model
        fits_of = self.fits_of_decoders if is_decode else self._fits_of_prefillers
        kinds = self.by_kind(self._down_to_drained(pool) or pool.serving(model))
        if not (fits := fits_of(kinds)):
            kinds = self.by_kind(pool.still_up(model))
            fits = fits_of(kinds)
        best = max(fits.values(), default=None)
        chosen = (endpoint for kind, fit in fits.items() if fit == best for endpoint in kinds[kind])
        return list(dict.fromkeys(chosen))

    def serving(self, pool: Pool) -> list[Endpoint]:
        return self._down_to_drained(pool) or pool.serving_or_dropped(self.wanted.model)

    def by_kind(self, endpoints: list[Endpoint]) -> dict[_Kind, list[Endpoint]]:
        kinds, wanted = defaultdict(list), self.wanted
        singled_out = {one for pair in self.matching.kept_apart() for one in pair}
        for endpoint in endpoints:
            is_trusted = endpoint not in wanted.avoid and not endpoint.lifecycle.is_ejected
            itself = endpoint if endpoint in singled_out else None
            for build in () if endpoint in wanted.unable else endpoint.builds:
                if not wanted.began_on or have_same_weights(build, wanted.began_on):
                    kinds[_Kind(build, endpoint.max_model_len, is_trusted, itself)].append(endpoint)
        return kinds

    def fits_of_decoders(self, kinds: Iterable[_Kind]) -> dict[_Kind, _Fit]:
        prefillers = self.by_kind(self.serving(self.matching.prefillers))
        labels = {one.build.revision for one in prefillers}
        fits = {}
        for kind in kinds:
            alone = self._fit(None, kind)
            if pairs := self._pairs(prefillers, kind):
                fits[kind] = max(pairs.values())
            elif self.wanted.decoder_can_prefill and kind.build.revision in labels:
                fits[kind] = _Fit(alone.room, alone.trusted + 1, (False, False))
            # Without any prefiller, the request waits for one in the prefill queue.
            elif not (self.wanted.needs_prefiller and prefillers):
                fits[kind] = alone
        return fits

    def _fits_of_prefillers(self, kinds: Collection[_Kind]) -> dict[_Kind, _Fit]:
        if not (wanted := self.wanted).decoder:
            return {kind: self._fit(None, kind) for kind in kinds}
        (decoder, build), matching = wanted.decoder, self.matching
        ours = next((one for one in self.by_kind([decoder]) if one.build == build), None)
        fits = self._pairs(kinds, ours) if ours else {}
        # The decoder's partner may have gone since the decoder was chosen.
        best = max(fits.values(), default=None)
        has_choice = kinds or (
            wanted.decoder_can_prefill and matching.is_odd_one_out(wanted, build)
        )
        if has_choice and wanted.can_start_over and not (best and all(best.likeness)):
            others = self.fits_of_decoders(self.by_kind(self.serving(matching.decoders)))
            if any(not best or fit > best for fit in others.values()):
                raise StartOver(Reason.OTHER_DECODER)
        return fits

    def _down_to_drained(self, pool: Pool) -> list[Endpoint]:
        if not (wanted := self.wanted).may_use_drained:
            return []
        length = wanted.lengths[pool is self.matching.decoders]
        for members in (pool.serving, pool.still_up, pool.drained):
            if able := [one for one in members(wanted.model) if wanted.allow(one, length)]:
                return able
        return []

    def _pairs(self, prefillers: Iterable[_Kind], decoder: _Kind) -> dict[_Kind, _Fit]:
        apart = self.matching.kept_apart()
        return {
            one: self._fit(one, decoder)
            for one in prefillers
            if have_same_weights(one.build, decoder.build)
            and (one.endpoint, decoder.endpoint) not in apart
        }

    def _fit(self, prefiller: _Kind | None, decoder: _Kind) -> _Fit:
        """Without a prefiller, the decoder serves alone."""
        of_prefiller, of_decoder = self.wanted.lengths
        room = min(decoder.max_model_len, of_decoder)
        if not prefiller:
            return _Fit(room, decoder.is_trusted, (True, True))
        if prefiller.max_model_len < of_prefiller:
            room = min(room, prefiller.max_model_len)
        trusted = prefiller.is_trusted + decoder.is_trusted
        return _Fit(room, trusted, likeness(prefiller.build, decoder.build))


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
