"""The metrics that only a PD proxy has."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import Metric

from pd_proxy.findings import KINDS
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.observe.series import counter, deployment_label, gauge, imbalance
from proxy_core.observe.timeline import PHASES
from proxy_core.status import DeploymentStatus, PdStatus

_RECOVERY = {
    "retries": "Times that a failed request was tried again",
    "resumes": "Broken streams that were continued on another decoder",
    "ejections": "Times that a member was taken out of service for a while for failing requests",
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


def _ages(deployment: DeploymentStatus) -> dict[str, float]:
    oldest = deployment.oldest_request
    return {phase: oldest.seconds if oldest and oldest.phase == phase else 0 for phase in PHASES}


def _findings(deployment: DeploymentStatus) -> dict[str, float]:
    counts = Counter(finding.kind for finding in deployment.findings)
    return {kind: counts[kind] for kind in KINDS}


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
                groups[deployment, endpoint.group or endpoint.address.authority].append(tokens[key])
    labels = ("deployment", "member", "rank")
    meaning = "Open requests on the decode rank, including those of other PD proxies"
    yield gauge("rank_requests_in_flight", meaning, requests, labels)
    meaning = "Context tokens on the decode rank, including those of other PD proxies"
    yield gauge("rank_context_tokens", meaning, tokens, labels)
    yield imbalance(groups)
