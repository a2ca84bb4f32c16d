"""The metrics that only a front door has."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import Metric

from proxy_core.endpoints.pool import Pool
from proxy_core.observe.series import counter, gauge, imbalance


def of_front_door(details: Mapping[str, Any], decoders: Pool) -> Iterator[Metric]:
    """`details` are those of /status."""
    waiting = details["waiting"]
    queued = {("prefill",): waiting["prefiller"], ("decode",): waiting["decoder"]}
    yield gauge("queued_requests", "Requests that wait for a slot", queued, ["role"])
    for name, meaning in (
        ("retries", "Attempts after a request's first"),
        ("resumes", "Streams that were continued on another decoder"),
        ("ejections", "Times that a member was rested for failing requests"),
        ("kv_expired", "Hand-offs that were dropped because their lease may have run out"),
        ("kv_released", "Hand-offs whose KV was freed without being used"),
        ("kv_stranded", "Hand-offs whose KV an engine may have kept for nothing"),
    ):
        yield counter(name, meaning, details["recovery"][name])
    causes = {(cause,): count for cause, count in details["local_prefills"].items()}
    yield counter("local_prefills", "Prompts that a decoder computed", causes, ["cause"])

    requests, tokens = {}, {}
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for endpoint in decoders.endpoints.values():
        for rank in endpoint.ranks:
            key = rank.stats.name, rank.name
            requests[key], tokens[key] = endpoint.load_of(rank)
            groups[endpoint.group or endpoint.address.authority].append(tokens[key])
    labels = ("member", "rank")
    yield gauge("rank_requests_in_flight", "From all front doors", requests, labels)
    yield gauge("rank_context_tokens", "From all front doors", tokens, labels)
    yield imbalance(groups)
