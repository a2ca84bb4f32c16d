"""The CPU that a whole request costs our proxies, over that of programs loaded at the same time."""

import asyncio
import ssl
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import trustme

from benchmarks.relay.cases import Case
from benchmarks.relay.report import print_table, spread
from benchmarks.relay.side_by_side import Load, Side
from benchmarks.relay.subjects import ROUTER, SMG, Stage, Subject, find_router
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster

# The columns of each path: its front door, and its DP proxy if it has one.
PATHS = {"straight": ["Straight"], "link": ["Link", "DP proxy"]}
_OURS, _ORDINARY, _BASELINE, _VLLM = "Lockstep", "ordinary chat", "baseline", "on vLLM"


@dataclass
class Result:
    """One case on one path."""

    case: Case
    # For each side and round, the microseconds of its front door, and of its DP proxy if any.
    rounds: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    # For each side, the share of the requests whose decoder prefilled for itself, if any did.
    local_shares: dict[str, float] = field(default_factory=dict)

    def microseconds(self, side: str, program: int = 0) -> str:
        if side not in self.rounds:
            return ""
        median = statistics.median(one[program] for one in self.rounds[side])
        return f"{median / self.case.tokens:.1f}" if self.case.is_per_token else f"{median:,.0f}"

    def ratio(self, other: str, program: int) -> str:
        return spread(self.ratios(other, program), 2) if other in self.rounds else ""

    def ratios(self, other: str, program: int) -> list[float]:
        """Compare a proxy with its like on the other side, or else with that side's one program."""
        pairs = zip(self.rounds[_OURS], self.rounds[other], strict=True)
        return [a[program] / b[min(program, len(b) - 1)] for a, b in pairs]


class Comparison:
    """Starts each subject when a case first needs it."""

    def __init__(self, stage: Stage, baseline: Path | None) -> None:
        self._stage, self._baseline = stage, baseline
        self._started: dict[Hashable, Subject] = {}

    async def measure(self, case: Case, path: str, rounds: int) -> Result:
        sides, result = await self.sides(case, path), Result(case)
        load = Load(list(sides.values()))
        async with load.warmed_up():
            before = {side: await self._counts(side) for side in sides.values()}
            sent_before = load.sent
            for _ in range(rounds):
                for name, figures in zip(sides, await load.round(), strict=True):
                    result.rounds[name].append(list(figures.values()))
        sent = load.sent - sent_before
        for name, side in sides.items():
            pairs = zip(await self._counts(side), before[side], strict=True)
            retries, resumes, local_prefills = (now - then for now, then in pairs)
            if retries or resumes != (sent if side.case.is_resumed else 0):
                raise RuntimeError(f"{name}: {retries} retries, {resumes} resumes, {sent} requests")
            if local_prefills:
                result.local_shares[name] = local_prefills / sent
        return result

    async def sides(self, case: Case, path: str) -> dict[str, Side]:
        starts = {_OURS: self._front_door(_OURS, case, path)}
        if case.on_sglang:
            starts[_VLLM] = self._front_door(_VLLM, case, path)
            if case.router_serves_it and find_router(SMG):
                starts[SMG] = self._side(case, SMG, self._stage.sglang.smg)
        elif case.router_serves_it and find_router():
            starts[ROUTER] = self._side(
                case, case.routing, lambda: self._stage.router(case.routing)
            )
        if case.ordinary:
            starts[_ORDINARY] = self._front_door(_ORDINARY, case.ordinary, path)
        if self._baseline:
            starts[_BASELINE] = self._front_door(_BASELINE, case, path)
        return dict(zip(starts, await asyncio.gather(*starts.values()), strict=True))

    async def _front_door(self, name: str, case: Case, path: str) -> Side:
        is_sglang, has_tls = case.on_sglang and name != _VLLM, case.transport != "plain"
        stage = self._stage.sglang if is_sglang else self._stage

        async def start() -> Subject:
            certificate = stage.cluster.directory / f"{name} {path}.pem"
            return await stage.front_door(
                *(["--ssl-certfile", certificate] if has_tls else []),
                over_link=path == "link",
                routing=case.routing,
                tls=_issue_certificate(certificate) if has_tls else None,
                source=self._baseline if name == _BASELINE else None,
            )

        return await self._side(case, (name, path, case.routing, has_tls, is_sglang), start)

    async def _side(
        self, case: Case, key: Hashable, start: Callable[[], Awaitable[Subject]]
    ) -> Side:
        if key not in self._started:
            self._started[key] = await start()
        return Side(self._started[key], case)

    async def _counts(self, side: Side) -> tuple[int, int, int]:
        """Return a front door's retries, resumes and local prefills so far."""
        if not side.subject.front_door:
            return 0, 0, 0
        status = await self._stage.cluster.get(side.subject.front_door, "/status")
        recovery = status["recovery"]
        return recovery["retries"], recovery["resumes"], sum(status["local_prefills"].values())


async def report(
    title: str, cases: Sequence[Case], paths: Sequence[str], rounds: int, baseline: Path | None
) -> None:
    results: dict[str, list[Result]] = {}
    for path in paths:
        # Each path has its own cluster, so that fewer idle programs run beside the measured ones.
        async with LocalCluster() as cluster:
            comparison = Comparison(await Stage.start(cluster), baseline)
            results[path] = [await comparison.measure(case, path, rounds) for case in cases]
    _print(title, results)


def _print(title: str, results: dict[str, list[Result]]) -> None:
    programs = [(name, path, at) for path in results for at, name in enumerate(PATHS[path])]
    first = next(iter(results.values()))
    columns = {"Request": [result.case.title for result in first]}
    for other in (_VLLM, ROUTER, SMG, _ORDINARY, _BASELINE):
        for name, path, at in programs:
            columns[f"{name} / {other}"] = [result.ratio(other, at) for result in results[path]]
    for name, path, at in programs:
        columns[f"{name}, µs"] = [result.microseconds(_OURS, at) for result in results[path]]
    for router in (ROUTER, SMG):
        columns[f"{router}, µs"] = [result.microseconds(router) for result in first]
    columns = {head: cells for head, cells in columns.items() if any(cells)}
    print_table(title, list(columns), zip(*columns.values(), strict=True))
    print()
    if ranked := sorted(
        (statistics.median(result.ratios(_VLLM, at)), f"{result.case.title} ({name})")
        for name, path, at in programs
        for result in results[path]
        if result.case.on_sglang
    ):
        for word, (ratio, where) in (("Best", ranked[0]), ("Worst", ranked[-1])):
            print(f"{word} beside vLLM: {ratio:.2f}, for {where}")
    for path, of_path in results.items():
        for result in of_path:
            for side, share in result.local_shares.items():
                print(f"{result.case.title} ({side}, {path}): {share:.0%} had no prefill leg")


def _issue_certificate(path: Path) -> ssl.SSLContext:
    """Write a certificate with its key, and return a client's context that trusts it."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(path)
    authority.configure_trust(context)
    return context
