"""What is wrong with a deployment, as far as its members' own words and counters show. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.scheduling.matching import can_exchange_kv
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import Fault, State
from proxy_core.status import Finding
from registry.messages import Build

FAULT, WARNING = "fault", "warning"
KINDS = (
    "kv_not_pulled",
    "no_hand_off",
    "lost",
    "down",
    "key",
    "misfit",
    "model",
    "length",
    "version",
    "pair",
    "prompt",
    "ranks",
)


def findings_of(deployment: Deployment, now: float) -> list[Finding]:
    return [
        *of_members(deployment),
        *of_agreement(deployment),
        *of_traffic(deployment),
        *of_pairs(deployment, now),
    ]


def of_pairs(deployment: Deployment, now: float) -> Iterator[Finding]:
    state = deployment.state
    for prefiller, decoder in state.local.matching.kept_apart():
        problem = f"it does not pull KV from {prefiller.address}, so the two are not paired"
        cure = "add that prefiller's devices to the decoder's --kv-transfer-config"
        yield Finding(FAULT, "pair", str(decoder.address), problem, cure)
    for decoder in state.summed.decoders.pool.endpoints.values():
        if problem := state.local.kv_flow.other_prompt(decoder, now):
            cure = "give both roles the same chat template, tokenizer and parsers"
            yield Finding(WARNING, "prompt", str(decoder.address), problem, cure)


def of_traffic(deployment: Deployment) -> Iterator[Finding]:
    flow = deployment.local.kv_flow
    for endpoint in deployment.local.membership.endpoints():
        for rank in flow.not_pulling(endpoint):
            who = f"its rank {rank}" if endpoint.lists_ranks or len(endpoint.ranks) > 1 else "it"
            problem = f"{who} computes the prompts that it should pull"
            yield kv_not_pulled(deployment, endpoint, problem)
        if endpoint in flow.missed:
            yield no_hand_off(endpoint, flow.missed[endpoint])


def kv_not_pulled(deployment: Deployment, endpoint: Endpoint, problem: str) -> Finding:
    name = deployment.settings.connector
    cure = f"start it with a --kv-transfer-config, and check that {name} is the right --connector"
    return Finding(FAULT, "kv_not_pulled", str(endpoint.address), problem, cure)


def no_hand_off(endpoint: Endpoint, message: str) -> Finding:
    problem, _, cure = message.partition("; ")
    return Finding(FAULT, "no_hand_off", str(endpoint.address), problem, cure)


def of_members(deployment: Deployment) -> Iterator[Finding]:
    for lost, (_, problem) in deployment.local.membership.lost.items():
        cure = "look at its process, and at the network between it and this proxy"
        yield Finding(WARNING, "lost", str(lost), problem, cure)
    if deployment.agreed.gate.is_closed:
        return
    for endpoint in deployment.local.membership.endpoints():
        lifecycle, address = endpoint.lifecycle, str(endpoint.address)
        if lifecycle.is_drained:
            continue
        if (found := len(endpoint.present_members)) < len(endpoint.members):
            yield _too_few_ranks(address, "it", len(endpoint.members), found)
        for rank in endpoint.heartbeat.ranks if endpoint.heartbeat else ():
            if rank.named_dp_size:
                yield _too_few_ranks(address, rank.address, rank.named_dp_size, rank.dp_size)
        if lifecycle.fault is Fault.KEY_REFUSED:
            cure = (
                "set --engine-api-key to the engine's own --api-key; an engine that registers from "
                "another host gets it only with --cluster-key or --allow-network"
            )
            yield Finding(FAULT, "key", address, "it refuses the key that this proxy sends", cure)
        elif misfit := deployment.local.membership.misfit(endpoint):
            yield Finding(FAULT, "misfit", address, *misfit)
        elif not lifecycle.can_serve:
            problem = f"it is {lifecycle.state}: {lifecycle.reason}"
            yield Finding(FAULT, "down", address, problem, "look at its log, or remove it")
        elif endpoint.is_independent and endpoint.heartbeat:
            for rank in endpoint.heartbeat.ranks:
                if rank.state in (State.DOWN, State.STARTING):
                    problem = f"its rank {rank.address} is {rank.state}"
                    yield Finding(FAULT, "down", address, problem, "look at that rank's log")


def _too_few_ranks(member: str, engine: str, named: int, found: int) -> Finding:
    problem = f"{engine} is named with dp={named}, but has only {found} ranks"
    return Finding(FAULT, "ranks", member, problem, f"name it with dp={found}")


def of_agreement(deployment: Deployment) -> Iterator[Finding]:
    """Compare the members that serve one model."""
    has_roles = deployment.connector.has_prefill_stage
    by_model: defaultdict[str, list[Endpoint]] = defaultdict(list)
    serving = [one for one in deployment.local.membership.endpoints() if one.lifecycle.can_serve]
    for endpoint in serving:
        for model in endpoint.base_models:
            by_model[model].append(endpoint)
    for model, endpoints in by_model.items():
        prefillers, decoders = (queue.pool.serving(model) for queue in deployment.summed.queues)
        if has_roles and not (prefillers and decoders):
            yield from _of_lone_role(deployment, model, endpoints)
            continue
        yield from _of_lengths(model, prefillers, decoders)
        yield from _of_builds(prefillers, decoders)


def _of_lone_role(deployment: Deployment, model: str, ours: list[Endpoint]) -> Iterator[Finding]:
    other = next(one.pool for one in deployment.summed.queues if one.pool.role != ours[0].role)
    # If the other role's engines are only down, that has been said of them.
    if other.serving() and not any(one.serves(model) for one in other.endpoints.values()):
        problem = f"it serves {model!r}, which no {other.role} engine has"
        cure = "give both roles the same --served-model-name, or use --connector none for it"
        # It may be an embedding model, which needs only one engine.
        level = FAULT if deployment.catalog.why_not_serving() else WARNING
        yield from (Finding(level, "model", str(one.address), problem, cure) for one in ours)


def _of_lengths(
    model: str, prefillers: list[Endpoint], decoders: list[Endpoint]
) -> Iterator[Finding]:
    known = [one for one in (*prefillers, *decoders) if one.max_model_len < math.inf]
    longest = max((one.max_model_len for one in known), default=0)
    for role in (prefillers, decoders):
        # Long requests can go round a short engine, unless its whole role is short.
        level = WARNING if any(one.max_model_len >= longest for one in role) else FAULT
        for one in (one for one in role if one.max_model_len < longest):
            problem = f"it takes {one.max_model_len} tokens of {model!r}, and others take {longest}"
            cure = "give all the model's engines the same --max-model-len"
            yield Finding(level, "length", str(one.address), problem, cure)


def _of_builds(prefillers: list[Endpoint], decoders: list[Endpoint]) -> Iterator[Finding]:
    # One of each build stands for the rest, so that a large fleet is not compared pair by pair.
    samples = [list({one.builds: one for one in role}.values()) for role in (prefillers, decoders)]
    lonely = [p for p in prefillers if not any(can_exchange_kv(p, d) for d in samples[1])]
    if prefillers:
        lonely += [d for d in decoders if not any(can_exchange_kv(p, d) for p in samples[0])]
    for one in lonely:
        theirs = _described(samples[one.role == "prefill"])
        problem = f"it has {_described([one])}, but the other role has only {theirs}"
        cure = "run the same revision, engine version and model on a prefiller and a decoder"
        yield Finding(FAULT, "version", str(one.address), problem, cure)
    builds = {build for one in (*samples[0], *samples[1]) for build in one.builds}
    versions, roots = {one.version for one in builds}, {one.root for one in builds}
    if not lonely and (len(versions - {""}) > 1 or len(roots - {""}) > 1):
        problem = f"one model's engines differ: {_described([*samples[0], *samples[1]])}"
        yield Finding(WARNING, "version", "", problem, "finish the upgrade")


def _described(endpoints: list[Endpoint]) -> str:
    return "; ".join(sorted({_words(build) for one in endpoints for build in one.builds})[:4])


def _words(build: Build) -> str:
    parts = {"revision": build.revision, "version": build.version, "root": build.root}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value) or "no revision"
