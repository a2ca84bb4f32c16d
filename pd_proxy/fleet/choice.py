"""Which deployment gets a request, and under which model's name.

The first of these that there is, in the order of the config file:

1. A deployment that lists the model, and can serve it now.
2. One that has the model and is paused. The request waits for it.
3. One that has the model and cannot serve it now. The request gets its reason, in a 503.
4. One whose engines list no models, or one with --any-model.

A deployment whose family lacks the route is passed over.

Where several deployments serve the model, sharing.py goes on from there.

A glob alias takes only a name that no member has, so the members are heard before it first does.

A request that names no model is for the first deployment's, and no other model may answer it.
"""

import asyncio

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.observe.series import DEFAULT_DEPLOYMENT
from registry import clock

_NAMES_SHOWN = 20
# Every member that registers sends a heartbeat in this time.
_TIME_TO_REGISTER = 5.5
_POLL = 0.1


async def choose(fleet: Fleet, name: str, route: Route) -> Deployment:
    """`name` is "" if the request names no model. Raises ProxyError if no deployment will do."""
    first = await _for_model(fleet, name, route)
    return first if first.catalog.has_route(route) else _with_route(fleet, first, name, route)


def _with_route(fleet: Fleet, first: Deployment, name: str, route: Route) -> Deployment:
    """The first one's engines lack the route, but another family may serve the same model."""
    model = first.catalog.model_for(name) or first.catalog.usual_model()
    able = [
        one
        for one in fleet.deployments
        if one.catalog.has_route(route) and one.catalog.knows(model)
        if (one.catalog.model_for(name) or one.catalog.usual_model()) == model
    ]
    if able:
        return _known_to(able, name or model, route) or _for_unlisted(able, name or model, route)
    family = first.local.membership.decoders.family.name
    raise ProxyError(404, f"this model is served by {family}, which has no {route.path}")


async def _for_model(fleet: Fleet, name: str, route: Route) -> Deployment:
    if fleet.with_globs and name not in fleet.captured_names and _is_captured(fleet, name):
        await _until_names_are_heard(fleet, name)
        fleet.note_captured(name)
    while True:
        try:
            if not name:
                return _for_unnamed(fleet.deployments, route)
            found = _known_to(fleet.deployments, name, route)
            return found or await _for_unknown(fleet, name, route)
        except ProxyError:
            if not _is_starting_behind_balancer(fleet.deployments):
                raise
        await asyncio.sleep(_POLL)


async def until_members_are_heard(fleet: Fleet) -> None:
    """Wait while a door that has just started would list too few models to a balancer's client."""
    while _is_starting_behind_balancer(fleet.deployments):
        if not any(one.catalog.why_not_serving() for one in fleet.in_use):
            return
        await asyncio.sleep(_POLL)


def _is_captured(fleet: Fleet, name: str) -> bool:
    return any(catalog.captured_as(name) for catalog in fleet.with_globs)


async def _until_names_are_heard(fleet: Fleet, name: str) -> None:
    """The name may be that of a new adapter, or of a member that is yet to register or answer."""
    while _is_starting(fleet.deployments) and _is_captured(fleet, name):
        is_silent = (
            one.catalog.why_unserved("") and not one.catalog.names() for one in fleet.in_use
        )
        if not (any(is_silent) or _expects_members(fleet.deployments)):
            break
        await asyncio.sleep(_POLL)
    await asyncio.gather(*(one.local.prober.refresh_models() for one in fleet.in_use))


async def _for_unknown(fleet: Fleet, name: str, route: Route) -> Deployment:
    serving = [one for one in fleet.in_use if not one.catalog.why_unserved("", route)]
    if not any(one.catalog.takes_any_model for one in serving):
        # The name may be that of an adapter which was loaded a moment ago.
        await asyncio.gather(*(one.local.prober.refresh_models() for one in serving))
        if found := _known_to(fleet.deployments, name, route):
            return found
    while True:
        try:
            return _for_unlisted(fleet.in_use, name, route)
        except ProxyError as error:
            # No SDK retries a 404, so we first hear every member that may have the model.
            if error.status != 404 or not _expects_members(fleet.deployments):
                raise
        await asyncio.sleep(_POLL)
        if found := _known_to(fleet.deployments, name, route):
            return found


def _is_starting(deployments: list[Deployment]) -> bool:
    return clock.now() < max(one.state.started_at for one in deployments) + _TIME_TO_REGISTER


def _is_starting_behind_balancer(deployments: list[Deployment]) -> bool:
    """nginx sends us requests as soon as our port is open, and cannot take a refusal elsewhere."""
    return deployments[0].state.shared.admission.is_behind_balancer and _is_starting(deployments)


def _expects_members(deployments: list[Deployment]) -> bool:
    return _is_starting(deployments) and any(
        not member.named for one in deployments for member in one.local.membership.endpoints()
    )


def _for_unnamed(deployments: list[Deployment], route: Route) -> Deployment:
    first = deployments[0]
    if len(deployments) > 1:
        first = next(one for one in deployments if not _is_unused_default(one))
    if first.agreed.gate.is_closed or not first.catalog.why_unserved("", route):
        return first
    if model := first.catalog.usual_model():
        for one in deployments:
            if one.catalog.usual_model() == model and not one.catalog.why_unserved(model, route):
                return one
    raise first.catalog.refusal("", route)


def _is_unused_default(deployment: Deployment) -> bool:
    membership = deployment.local.membership
    has_had_members = membership.endpoints() or membership.lost or membership.models_of_the_departed
    return deployment.name == DEFAULT_DEPLOYMENT and not has_had_members


def _known_to(deployments: list[Deployment], name: str, route: Route) -> Deployment | None:
    for deployment in deployments:
        catalog = deployment.catalog
        model = catalog.model_for(name)
        # With a single deployment, it does not matter whether its engines have named the model.
        if len(deployments) > 1 and not catalog.lists(model):
            continue
        is_paused = deployment.agreed.gate.is_closed
        if not (is_paused or catalog.why_unserved(catalog.routed_as(model), route)):
            return deployment
    for deployment in deployments:
        model = deployment.catalog.model_for(name)
        if deployment.agreed.gate.is_closed and deployment.catalog.knows(model):
            return deployment
    return None


def _for_unlisted(deployments: list[Deployment], name: str, route: Route) -> Deployment:
    models = {one: one.catalog.model_for(name) for one in deployments}
    for one, model in models.items():
        if one.catalog.knows(model):
            raise one.catalog.refusal(model, route)
    for one, model in sorted(models.items(), key=lambda it: not it[0].catalog.takes_any_model):
        is_served = not one.catalog.why_unserved(one.catalog.routed_as(model), route)
        has_no_list = one.local.membership.endpoints() and not one.catalog.names()
        is_open_to_any = one.catalog.takes_any_model or has_no_list
        if is_served or (one.agreed.gate.is_closed and is_open_to_any):
            return one
    down = [
        one
        for one in deployments
        if one.catalog.why_unserved("", route) and not one.agreed.gate.is_closed
    ]
    for one in down:
        # We cannot tell what a deployment would serve if its engines have never answered.
        membership = one.local.membership
        is_silent = not one.catalog.names() and (
            membership.endpoints() or not membership.models_of_the_departed
        )
        if len(down) == len(deployments) or is_silent or one.catalog.takes_any_model:
            raise one.catalog.refusal("", route)
    for model in set(models.values()) - {name}:
        message = f"`{name[:200]}` is an alias of `{model}`, which no engine has."
        raise ProxyError(404, message, "model")
    raise no_such_model(name, set().union(*(one.catalog.names() for one in deployments)))


def no_such_model(name: str, names: set[str]) -> ProxyError:
    listed = sorted(names)
    others = ", ".join(listed if len(listed) <= _NAMES_SHOWN else [*listed[:_NAMES_SHOWN], "..."])
    message = f"The model `{name[:200]}` does not exist."
    return ProxyError(404, f"{message} This cluster has: {others}." if listed else message, "model")
