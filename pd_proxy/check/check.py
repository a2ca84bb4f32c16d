"""Choosing the trials for one deployment, and finding out who is to blame for those that fail."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from pd_proxy.check.abilities import of_abilities, of_resume
from pd_proxy.check.trial import Result, Trial, does_pooling, try_pair
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.state import NODES_COUNTERS_LAG
from pd_proxy.legs.failure import Failure
from pd_proxy.report import findings
from pd_proxy.report.findings import FAULT, WARNING
from pd_proxy.scheduling.matching import can_exchange_kv, share_weights
from proxy_core.endpoints.endpoint import Endpoint, Rank, ranks_of
from proxy_core.errors import StartOver
from proxy_core.family.probes import Ability
from proxy_core.status import DeploymentCheck, Finding
from registry import clock

_AT_ONCE = 32
_GOOD = (Result.SERVED, Result.MOVED, Result.UNKNOWN)


async def check(deployment: Deployment) -> DeploymentCheck:
    if any(one.is_node for one in deployment.local.membership.endpoints()):
        # A DP proxy reports late, so KV that the previous connector moved could pass for a trial's.
        reported_by = deployment.local.kv_flow.connector_changed_at + NODES_COUNTERS_LAG
        await asyncio.sleep(reported_by - clock.now())
    if deployment.agreed.gate.is_closed:
        paused = Finding(WARNING, "unknown", "", "it is paused", "check again after POST /resume")
        return DeploymentCheck(deployment.name, 0, 0, [paused])
    endpoints = deployment.local.membership.endpoints()
    for endpoint in endpoints:
        deployment.local.prober.doubt_listing(endpoint)
    await asyncio.gather(*map(deployment.local.prober.probe, endpoints))
    return await _Check(deployment).run()


class _Check:
    """One run over one deployment."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._trials: list[Trial] = []
        self._pooling: set[Rank] = set()
        self._uses: Counter[Rank] = Counter()
        # A decoder's counters must show one request at a time.
        self._turns: dict[Rank, asyncio.Lock] = {}
        self._room = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> DeploymentCheck:
        deployment = self._deployment
        serving = [
            one for one in deployment.local.membership.endpoints() if one.lifecycle.can_serve
        ]
        # An engine may have several names for its one model, and one trial covers them all.
        models = dict.fromkeys(next(iter(one.base_models), "") for one in serving)
        for model in [model for model in models if model] or list(models):
            await self._try_model(model)
        found = [*findings.of_members(deployment), *self._of_agreement(), *self._of_trials()]
        found += findings.of_pairs(deployment, clock.now())
        is_explained = any(one.level == FAULT for one in found) or self._pooling
        if (reason := deployment.catalog.why_not_serving()) and not is_explained:
            cure = "start its engines, and name or register them"
            found.append(Finding(FAULT, "down", "", f"it cannot serve: {reason}", cure))
        found = list({(one.kind, one.member, one.problem): one for one in found}.values())
        generating, pooling = (
            [one for one in serving if not worked.isdisjoint(one.ranks)]
            for worked in (self._proven(self._trials), self._pooling)
        )
        found += await of_abilities(deployment, generating, pooling)
        moved = sum(trial.result is Result.MOVED for trial in self._trials)
        requests = len(self._trials) + len(self._pooling)
        resume = await of_resume(deployment, generating)
        return DeploymentCheck(deployment.name, requests, moved, found, resume)

    async def _try_model(self, model: str) -> None:
        deployment = self._deployment
        prefillers, decoders = (
            ranks_of(queue.pool.serving(model)) for queue in deployment.summed.queues
        )
        if not deployment.connector.has_prefill_stage:
            await asyncio.gather(*(self._try_alone(model, rank) for rank in decoders))
            return
        if not (prefillers and decoders):
            await asyncio.gather(*(self._try_pooling(r) for r in prefillers + decoders))
            return
        first = len(self._trials)
        await self._cover(model, prefillers + decoders, prefillers, decoders)
        if deployment.connector.has_fixed_peers:
            await self._cover_pairs(model, prefillers, decoders)
        # A pair that failed says little about either engine. So try each with one that works.
        good = self._proven(self._trials[first:])
        suspects = [rank for rank in prefillers + decoders if rank not in good]
        if good:
            partners = ([rank for rank in role if rank in good] for role in (prefillers, decoders))
            await self._cover(model, suspects, *partners)
        else:
            await asyncio.gather(*(self._try_pooling(rank) for rank in suspects))

    async def _cover(
        self, model: str, ranks: list[Rank], prefillers: list[Rank], decoders: list[Rank]
    ) -> None:
        """Use each of the ranks in at least one trial, with a partner from the other two lists."""
        pairs, covered = [], set[Rank]()
        for rank in ranks:
            is_prefiller = rank.endpoint.role == "prefill"
            if rank in covered:
                continue
            choices = (
                [(rank, one) for one in decoders]
                if is_prefiller
                else [(one, rank) for one in prefillers]
            )
            if pair := min(filter(_may_pair, choices), key=self._cost, default=None):
                pairs.append(pair)
                covered.update(pair)
                self._uses.update(pair)
        await asyncio.gather(*(self._try(model, *pair) for pair in pairs))

    async def _cover_pairs(self, model: str, prefillers: list[Rank], decoders: list[Rank]) -> None:
        """Try each prefiller with each decoder, since any one pair may be set up wrongly."""
        tried = {(t.prefiller.endpoint, t.decoder.endpoint) for t in self._trials if t.prefiller}
        pairs = {(p.endpoint, d.endpoint): (p, d) for p in prefillers for d in decoders}
        untried = (pair for key, pair in pairs.items() if key not in tried and _may_pair(pair))
        await asyncio.gather(*(self._try(model, *pair) for pair in untried))

    def _cost(self, pair: tuple[Rank, Rank]) -> tuple[bool, int]:
        is_alike = can_exchange_kv(pair[0].endpoint, pair[1].endpoint)
        return not is_alike, self._uses[pair[0]] + self._uses[pair[1]]

    async def _try(self, model: str, prefiller: Rank | None, decoder: Rank) -> Trial:
        async with self._turns.setdefault(decoder, asyncio.Lock()), self._room:
            trial = await try_pair(self._deployment, model, prefiller, decoder)
            self._trials.append(trial)
        return trial

    async def _try_alone(self, model: str, rank: Rank) -> None:
        if (await self._try(model, None, rank)).result is Result.FAILED:
            await self._try_pooling(rank)

    async def _try_pooling(self, rank: Rank) -> None:
        # An engine that runs a pooling model refuses completions.
        errors = [t.error for t in self._trials if rank in (t.prefiller, t.decoder)]
        if all(isinstance(error, Failure) and error.refusal in (400, 404, 501) for error in errors):
            async with self._room:
                if await does_pooling(self._deployment, rank):
                    self._pooling.add(rank)

    def _proven(self, trials: list[Trial]) -> set[Rank]:
        good = (trial for trial in trials if trial.result in _GOOD and not self._missed(trial))
        return {rank for trial in good for rank in (trial.prefiller, trial.decoder) if rank}

    def _missed(self, trial: Trial) -> list[Endpoint]:
        """Return those of its endpoints that are known to have left their part undone."""
        ranks, missed = (trial.prefiller, trial.decoder), self._deployment.local.kv_flow.missed
        return [rank.endpoint for rank in ranks if rank and rank.endpoint in missed]

    def _of_agreement(self) -> Iterator[Finding]:
        pooling = {str(rank.endpoint.address) for rank in self._pooling}
        for finding in findings.of_agreement(self._deployment):
            if finding.kind != "model":
                yield finding
            elif finding.member not in pooling:
                yield Finding(FAULT, "model", finding.member, finding.problem, finding.cure)

    def _of_trials(self) -> Iterator[Finding]:
        deployment, proven = self._deployment, self._proven(self._trials) | self._pooling
        apart = deployment.local.matching.kept_apart()
        for trial in self._trials:
            decoder = trial.decoder
            suspects = [r for r in (decoder, trial.prefiller) if r and r not in proven]
            if trial.prefiller and (trial.prefiller.endpoint, decoder.endpoint) in apart:
                continue
            if missed := self._missed(trial):
                for one in missed:
                    yield findings.no_hand_off(one, deployment.local.kv_flow.missed[one])
            elif trial.result is Result.UNKNOWN:
                yield _cannot_tell(decoder.endpoint)
            elif trial.result is Result.NOT_MOVED and trial.prefiller:
                culprit, source = (suspects or [decoder])[0].endpoint, trial.prefiller.name
                who = "it" if decoder.name == culprit.address.location else decoder.name
                problem = f"{who} computed what it should have pulled from {source}"
                yield findings.kv_not_pulled(deployment, culprit, problem)
            elif trial.error and decoder not in self._pooling:
                yield _failure(trial, suspects)


def _may_pair(pair: tuple[Rank, Rank]) -> bool:
    return share_weights(pair[0].endpoint, pair[1].endpoint)


def _cannot_tell(decoder: Endpoint) -> Finding:
    problem = "it answered, but we cannot tell whether it pulled the KV"
    cure = decoder.family.probes.CURES[Ability.PULLED_TOKENS]
    if decoder.is_node:
        cure += ", behind a DP proxy that sends us heartbeats"
    return Finding(WARNING, "unknown", str(decoder.address), problem, cure)


def _failure(trial: Trial, suspects: list[Rank]) -> Finding:
    error = trial.error
    if isinstance(error, StartOver):
        return Finding(WARNING, "unknown", "", "a pause has begun", "check again after it")
    culprit = error.rank if isinstance(error, Failure) else trial.decoder
    if suspects and culprit not in suspects:
        culprit = suspects[0]
    cure = "look at its log"
    if trial.prefiller:
        cure += f", and check that {trial.decoder.endpoint.family.probes.NEEDED_FOR_HAND_OFF}"
    return Finding(
        FAULT, "request", str(culprit.endpoint.address), f"a request failed: {error}", cure
    )
