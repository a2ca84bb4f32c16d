"""The metrics that only a PD proxy has."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import Metric

from proxy_core.endpoints.pool import Pool
from proxy_core.observe.series import counter, gauge, imbalance
from proxy_core.status import PdStatus


def of_status(status: PdStatus) -> Iterator[Metric]:
    queued = {("prefill",): status.waiting.prefiller, ("decode",): status.waiting.decoder}
    meaning = "Requests that are waiting for room on a prefiller or a decoder"
    yield gauge("queued_requests", meaning, queued, ["role"])
    recovery = status.recovery
    yield counter("retries", "Times that a failed request was tried again", recovery.retries)
    meaning = "Broken streams that were continued on another decoder"
    yield counter("resumes", meaning, recovery.resumes)
    meaning = "Times that a member was taken out of service for a while because it failed requests"
    yield counter("ejections", meaning, recovery.ejections)
    meaning = "Attempts that were abandoned because the KV lease may have expired"
    yield counter("kv_expired", meaning, recovery.kv_expired)
    yield counter("kv_released", "Hand-offs whose unused KV was freed early", recovery.kv_released)
    meaning = "Hand-offs whose unused KV an engine may still hold"
    yield counter("kv_stranded", meaning, recovery.kv_stranded)
    causes = {(cause,): count for cause, count in status.local_prefills.items()}
    meaning = "Requests whose prompt the decoder computed itself, by cause"
    yield counter("local_prefills", meaning, causes, ["cause"])


def of_ranks(decoders: Pool) -> Iterator[Metric]:
    """Report each rank's load. /status cannot supply it, as it adds up ranks that share a port."""
    requests, tokens = {}, {}
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for endpoint in decoders.endpoints.values():
        for rank in endpoint.ranks:
            key = rank.stats.name, rank.name
            requests[key], tokens[key] = endpoint.load_of(rank)
            groups[endpoint.group or endpoint.address.authority].append(tokens[key])
    labels = ("member", "rank")
    meaning = "Open requests on the decode rank, including those of other PD proxies"
    yield gauge("rank_requests_in_flight", meaning, requests, labels)
    meaning = "Context tokens on the decode rank, including those of other PD proxies"
    yield gauge("rank_context_tokens", meaning, tokens, labels)
    yield imbalance(groups)
