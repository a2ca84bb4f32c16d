"""The metrics that only a PD proxy has."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import Metric

from pd_proxy.doors.messages import Worker
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.report.findings import KINDS
from pd_proxy.report.roll import DOOR_KINDS
from proxy_core.endpoints.endpoint import Endpoint, ranks_of
from proxy_core.observe.series import counter, deployment_label, gauge, imbalance
from proxy_core.observe.timeline import PHASES
from proxy_core.status import DeploymentStatus, PdStatus, UsageLogStatus

_RECOVERY = {
    "retries": "Times that a failed request was tried again",
    "resumes": "Broken streams that were continued on another decoder",
    "ejections": "Times that a member was taken out of service for a while for failing requests",
    "suspensions": "Streams that were cut on purpose, to make room or to move them",
    "restarts": "Requests that had shown nothing, and gave way to a higher priority",
    "kv_expired": "Attempts that were abandoned because the KV lease may have expired",
    "kv_released": "Hand-offs whose unused KV was freed early",
    "kv_stranded": "Hand-offs whose unused KV an engine may still hold",
}


def of_status(status: PdStatus) -> Iterator[Metric]:
    deployments = {deployment_label(one.name): one for one in status.deployments}

    def each(read: Callable[[DeploymentStatus], float]) -> dict[tuple[str, ...], float]:
        return {(name,): read(one) for name, one in deployments.items()}

    def split(read: Callable[[DeploymentStatus], dict[str, float]]) -> dict[tuple[str, ...], float]:
        return {(name, key): n for name, one in deployments.items() for key, n in read(one).items()}

    meaning = "1 while the deployment can serve some model, otherwise 0"
    yield gauge("deployment_serving", meaning, each(lambda one: one.serving), ["deployment"])
    meaning = "1 while an operator has paused the deployment, otherwise 0"
    yield gauge("paused", meaning, each(lambda one: one.paused), ["deployment"])
    queued = split(lambda one: {"prefill": one.waiting.prefiller, "decode": one.waiting.decoder})
    meaning = "Requests that are waiting for room on a prefiller or a decoder"
    yield gauge("queued_requests", meaning, queued, ["deployment", "role"])
    meaning = "Age of the oldest open request, under the phase that it is in"
    yield gauge("oldest_request_seconds", meaning, split(_ages), ["deployment", "phase"])
    meaning = "Things that are wrong with the deployment, or may be; /status describes them"
    yield gauge("findings", meaning, split(_findings), ["deployment", "kind"])
    for name, meaning in _RECOVERY.items():
        counts = {(label,): getattr(one.recovery, name) for label, one in deployments.items()}
        yield counter(name, meaning, counts, ["deployment"])
    causes = split(lambda one: dict(one.local_prefills))
    meaning = "Requests whose prompt the decoder computed itself, by cause"
    yield counter("local_prefills", meaning, causes, ["deployment", "cause"])
    meaning = "1 if the latest reload of the config file was refused, otherwise 0"
    yield gauge("reload_failed", meaning, bool(status.config and status.config.error))


def of_doors(status: PdStatus, me: Worker, others: list[Worker]) -> Iterator[Metric]:
    kinds = Counter(finding.kind for finding in status.findings)
    meaning = "Things that are wrong between the front doors, or may be; /status describes them"
    yield gauge("door_findings", meaning, {(kind,): kinds[kind] for kind in DOOR_KINDS}, ["kind"])
    doors = [worker.door_id for worker in (me, *others)]
    yield gauge("doors", "Live front doors that this one acts with, and itself", len(set(doors)))
    yield gauge("workers", "Live workers of this front door", doors.count(me.door_id))
    # A replacement adds itself to the total that it takes over.
    yield counter("worker_replacements", "Workers that have died and been replaced", 0)


def of_tenants(status: PdStatus) -> Iterator[Metric]:
    tenants = {one.name: one for one in status.tenants}
    usage = {(name, of.model): of for name, one in tenants.items() for of in one.usage}
    labels = ["tenant", "model"]
    requests = {key: one.requests for key, one in usage.items()}
    yield counter("tenant_requests", "Ended requests that the limits had let in", requests, labels)
    tokens = {
        (*key, kind): getattr(one, f"{kind}_tokens")
        for key, one in usage.items()
        for kind in ("prompt", "cached", "completion")
    }
    meaning = "Tokens of ended requests. The cached ones are also among those of the prompt"
    yield counter("tenant_tokens", meaning, tokens, [*labels, "kind"])
    estimated = {key: one.estimated_tokens for key, one in usage.items()}
    meaning = "Those of the prompt and completion tokens that no engine has counted"
    yield counter("tenant_estimated_tokens", meaning, estimated, labels)
    limited = {(name, it): n for name, one in tenants.items() for it, n in one.limited.items()}
    meaning = "Requests that one of the tenant's limits has refused"
    yield counter("tenant_limited", meaning, limited, ["tenant", "limit"])
    in_flight = {(name,): one.in_flight for name, one in tenants.items()}
    yield gauge("tenant_requests_in_flight", "The tenant's open requests", in_flight, ["tenant"])
    queued = {(name,): one.queued for name, one in tenants.items()}
    meaning = "Those of them that wait for a prefiller or a decoder"
    yield gauge("tenant_queued_requests", meaning, queued, ["tenant"])
    written = status.usage_log or UsageLogStatus()
    meaning = "Lines that wait in memory for the usage log"
    yield gauge("usage_log_unwritten_lines", meaning, written.unwritten)
    meaning = "Lines that were dropped because too many were waiting"
    yield counter("usage_log_dropped_lines", meaning, written.dropped)


def _ages(deployment: DeploymentStatus) -> dict[str, float]:
    oldest = deployment.oldest_request
    return {phase: oldest.seconds if oldest and oldest.phase == phase else 0 for phase in PHASES}


def _findings(deployment: DeploymentStatus) -> dict[str, float]:
    counts = Counter(finding.kind for finding in deployment.findings)
    return {kind: counts[kind] for kind in KINDS}


def of_demand(deployments: Iterable[Deployment]) -> Iterator[Metric]:
    """Report what an autoscaler needs, over the ranks that serve."""
    seconds, counts, waiting, kv_use = {}, {}, {}, {}
    for deployment in deployments:
        name, timings = deployment_label(deployment.name), deployment.local.timings
        for queue in deployment.summed.queues:
            key = name, queue.pool.role
            ranks = ranks_of(queue.pool.serving())
            counts[key] = len(ranks)
            waiting[key] = sum(rank.seats.reading.waiting for rank in ranks)
            if shares := [rank.kv_use for rank in ranks if rank.kv_use is not None]:
                kv_use[key] = sum(shares) / len(shares)
            if queue is deployment.summed.prefillers:
                work = sum(rank.own_tokens for rank in ranks) + len(queue) * timings.typical_work
                seconds[key] = timings.queued_seconds(work)
    labels = ("deployment", "role")
    yield gauge("serving_ranks", "Ranks that can take requests", counts, labels)
    meaning = "Seconds that one prefiller would take for this PD proxy's open and queued prompts"
    yield gauge("queued_prefill_seconds", meaning, seconds, labels)
    meaning = "Requests that wait for room inside the engines, from all PD proxies"
    yield gauge("engine_waiting_requests", meaning, waiting, labels)
    meaning = "Share of the KV cache that open requests take, as the mean of the ranks that say"
    yield gauge("kv_usage_ratio", meaning, kv_use, labels)


def of_ranks(decoders: Iterable[Endpoint]) -> Iterator[Metric]:
    """Report each rank's load. /status cannot supply it, as it adds up ranks that share a port."""
    requests, tokens = {}, {}
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for endpoint in decoders:
        deployment = deployment_label(endpoint.deployment)
        for rank in endpoint.ranks:
            key = deployment, rank.stats.name, rank.name
            requests[key], tokens[key] = endpoint.load_of(rank)
            if not endpoint.is_independent:
                groups[deployment, endpoint.group or endpoint.address.location].append(tokens[key])
    labels = ("deployment", "member", "rank")
    meaning = "Open requests on the decode rank, including those of other PD proxies"
    yield gauge("rank_requests_in_flight", meaning, requests, labels)
    meaning = "Context tokens on the decode rank, including those of other PD proxies"
    yield gauge("rank_context_tokens", meaning, tokens, labels)
    yield imbalance(groups)
