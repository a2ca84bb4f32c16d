"""Draws a PD proxy's tenants as tables: their requests, their tokens and their keys. No I/O."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from lockstep_cli.operate.text import counted, duration, table
from proxy_core.status import KeyStatus, ModelUsage, TenantStatus

# pd_proxy/report/page.html folds and orders them in the same way.
_MOST_TENANTS = 8
_MOST_MODELS = 3
_MOST_KEYS = 12
_PRIORITIES = {"high": 0, "normal": 1, "low": 2}

_REQUESTS = ("tenant", "priority", "weight", "open", "queued", "suspended", "refused, by limit")
_TOKENS = ("tenant", "model", "requests", "prompt", "cached", "completion", "estimated")
_FIRST_TOKEN = ("tenant", "first token, p50", "p99")
_KEYS = ("tenant", "key", "requests", "last used")


def draw_tenants(tenants: Sequence[TenantStatus], everything: bool) -> Iterator[Text]:
    shown = list(tenants) if everything else heapq.nlargest(_MOST_TENANTS, tenants, key=_business)
    # Not by how busy they are, or the rows would change places under --watch.
    shown.sort(key=lambda tenant: (_PRIORITIES.get(tenant.priority, 1), tenant.name))
    note = f"  {len(tenants):,}; refusals and tokens are running totals"
    yield Text.assemble(("Tenants", "bold"), (note, "dim"))
    yield from table(_REQUESTS, [_requests(tenant) for tenant in shown], figures=range(2, 6))
    names = {tenant.name for tenant in shown}
    if rest := [tenant for tenant in tenants if tenant.name not in names]:
        busy, queued = sum(one.in_flight for one in rest), sum(one.queued for one in rest)
        refused = sum(sum(one.limited.values()) for one in rest)
        how = f"{busy:,} open, {queued:,} queued and {refused:,} refused"
        yield Text(f"  {len(rest):,} more, with {how}; --all shows them", "dim")
    if rows := [
        [tenant.name, duration(ms.p50), duration(ms.p99)]
        for tenant in shown
        if (ms := tenant.first_token_ms)
    ]:
        yield Text()
        yield from table(_FIRST_TOKEN, rows, figures=range(1, 3))
    if rows := [row for tenant in shown for row in _tokens(tenant, everything)]:
        yield Text()
        yield from table(_TOKENS, rows, figures=range(2, 7))


def draw_keys(keys: Sequence[KeyStatus], everything: bool) -> Iterator[Text]:
    """A tenant that has one key is not rotating it, so that key is left out."""
    counts = Counter(key.tenant for key in keys)
    wanted = [key for key in keys if everything or counts[key.tenant] > 1]
    if not wanted:
        return
    rows = [
        [key.tenant, key.label, f"{key.requests:,}", _last_use(key)]
        for key in (wanted if everything else wanted[:_MOST_KEYS])
    ]
    yield Text()
    yield Text.assemble(("Keys", "bold"), ("  since the proxy started", "dim"))
    yield from table(_KEYS, rows, figures=range(2, 4))
    if rest := len(wanted) - len(rows):
        yield Text(f"  {rest:,} more; --all shows them", "dim")


def _last_use(key: KeyStatus) -> str:
    return "never" if key.idle_seconds is None else f"{duration(1000 * key.idle_seconds)} ago"


def _size(usage: ModelUsage) -> int:
    return usage.prompt_tokens + usage.completion_tokens


def _business(tenant: TenantStatus) -> tuple[int, int, int]:
    return tenant.in_flight, sum(map(_size, tenant.usage)), sum(tenant.limited.values())


def _requests(tenant: TenantStatus) -> list[str]:
    counts = (f"{count:,}" for count in (tenant.in_flight, tenant.queued, tenant.suspended))
    refused = ", ".join(f"{limit} {count:,}" for limit, count in tenant.limited.items() if count)
    return [tenant.name, tenant.priority, f"{tenant.weight:g}", *counts, refused or "-"]


def _tokens(tenant: TenantStatus, everything: bool) -> Iterator[list[str]]:
    models = sorted(tenant.usage, key=_size, reverse=True)
    rows = [(usage.model, [usage]) for usage in models]
    if not everything and len(models) > _MOST_MODELS:
        rest = models[_MOST_MODELS - 1 :]
        rows[_MOST_MODELS - 1 :] = [(counted(len(rest), "more model"), rest)]
    for model, usages in rows:
        sums = (f"{sum(column):,}" for column in zip(*map(_counts, usages), strict=True))
        requests, prompt, cached, completion, estimated = sums
        cached = "~" * any(usage.is_cached_estimated for usage in usages) + cached
        estimated = "-" if estimated == "0" else f"~{estimated}"
        yield [tenant.name, model, requests, prompt, cached, completion, estimated]


def _counts(usage: ModelUsage) -> tuple[int, ...]:
    tokens = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
    return usage.requests, *tokens, usage.estimated_tokens
