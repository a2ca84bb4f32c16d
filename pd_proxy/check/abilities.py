"""Warning of what engines cannot do, with the flag that would let them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.report.findings import WARNING
from proxy_core.api import EMBED_V2, MESSAGES
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.family.probes import Ability
from proxy_core.status import Finding, RouteResume

_NAMES_SHOWN = 8

_Ask = Callable[[Endpoint], Awaitable[bool | None]]


async def of_abilities(
    deployment: Deployment, generating: list[Endpoint], pooling: list[Endpoint]
) -> list[Finding]:
    abilities, prober = deployment.local.abilities, deployment.local.prober
    probes, cures = deployment.family.probes, deployment.family.probes.CURES
    decoders = [one for one in generating if one.role == "decode"]
    found: list[Finding] = []

    def warn(endpoints: list[Endpoint], problem: str, cure: str) -> None:
        names = [str(one.address) for one in endpoints]
        if len(names) == 1:
            found.append(Finding(WARNING, "ability", names[0], problem, cure))
        elif names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            problem = f"on {', '.join(names[:_NAMES_SHOWN])}{more}, {problem}"
            found.append(Finding(WARNING, "ability", "", problem, cure))

    problem = "a chat's token ids are ignored, so chats cannot be resumed, pre-empted or moved"
    warn(await _lacking(decoders, abilities.takes_chat_ids), problem, cures[Ability.CHAT_IDS])
    for route, endpoints in ((MESSAGES, generating), (EMBED_V2, pooling)):
        problem = f"cache_salt is ignored on {route.path}, so that route is closed to tenants with "
        problem += "private caches"
        if route.generates:
            problem += ", and may have to do without prefillers"
        lacking = await _lacking(endpoints, functools.partial(abilities.keeps_salt, route=route))
        warn(lacking, problem, probes.cure_for_salt(route))
    warn(
        decoders if await _store_ignores_salt(deployment, decoders) else [],
        "the KV store ignores cache_salt, so tenants with private caches are refused, and it "
        "must be emptied when the weights change",
        "use a store that obeys the salt, or give those tenants private-cache: false",
    )
    lacking = [one for one in generating if not any(rank.has_gauges for rank in one.ranks)]
    problem = "there are no metrics, so load and KV leases must be guessed"
    warn(lacking, problem, cures[Ability.METRICS])
    lacking = [one for one in generating if not (one.is_node or prober.has_pause_route(one))]
    problem = "there is no /pause, which only an update of the weights in place needs"
    warn(lacking, problem, f"{cures.get(Ability.PAUSE)}, if you make such updates")
    reporting = [one for one in generating if one.role == "prefill"] or decoders
    if deployment.connector.decoder_reports_prefill:
        reporting = decoders
    problem = "cached tokens are not reported, so usage cannot show them"
    lacking = await _lacking(reporting, abilities.counts_cached_tokens)
    warn(lacking, problem, cures[Ability.CACHED_TOKENS])
    if deployment.connector.decoder_can_prefill and Ability.DERENDER in cures:
        lacking = await _lacking(
            generating, functools.partial(abilities.has, ability=Ability.DERENDER)
        )
        if lacking == generating and not deployment.settings.hold_tool_calls:
            problem = "token ids cannot be derendered, so a cut inside a tool call ends in an error"
            cure = f"{cures[Ability.DERENDER]}, or this proxy with --hold-tool-calls"
            warn(lacking, problem, cure)
    return found


async def of_resume(deployment: Deployment, generating: list[Endpoint]) -> list[RouteResume]:
    """Ask the engines all that the report depends on."""
    routes, abilities = deployment.resumable_routes, deployment.local.abilities
    for route in deployment.family.translators:
        for ability, engines in () if routes.obstacle(route) else routes.needs(route):
            if ability is not Ability.CHAT_IDS:  # `of_abilities` has asked about that
                asked = [one for one in engines if one in generating]
                await asyncio.gather(*(abilities.has(one, ability) for one in asked))
    return routes.report() if generating else []


async def _store_ignores_salt(deployment: Deployment, decoders: list[Endpoint]) -> bool:
    if not (deployment.connector.store_may_ignore_salt and decoders):
        return False
    # The check's own requests have started the look.
    store = deployment.local.kv_store
    if store.looking:
        await asyncio.wait([store.looking], timeout=deployment.settings.first_token_timeout)
    return not store.obeys_salt


async def _lacking(endpoints: list[Endpoint], ask: _Ask) -> list[Endpoint]:
    answers = await asyncio.gather(*map(ask, endpoints))
    return [one for one, answer in zip(endpoints, answers, strict=True) if answer is False]
