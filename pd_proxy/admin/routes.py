"""Adding, draining and removing members. The bodies are those of vllm-ascend's example proxy."""

import logging
from typing import Any

import msgspec
from quart import Quart, request

from pd_proxy.admin.admin import Admin
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.http.body import RequestBody
from proxy_core.server.intake import client_host, read_body
from proxy_core.server.operators import Operators

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 2**20
_READ_SECONDS = 10


class _Change(msgspec.Struct):
    instances: str | list[str]
    type: str | None = None


def add_routes(app: Quart, admin: Admin, operators: Operators) -> None:
    # A budget of their own, so that they work when clients have used up theirs.
    admission = Admission(_MAX_BODY_BYTES, 16 * _MAX_BODY_BYTES, _READ_SECONDS)

    async def read_change() -> tuple[Pool | None, list[EndpointSpec]]:
        operators.check_admin(request)
        body = RequestBody.parse(await read_body(request, admission))
        return _parse(body, admin)

    def answer(done: str, specs: list[EndpointSpec], is_news: bool = True) -> dict[str, Any]:
        message = f"{done} {', '.join(str(spec.address) for spec in specs)}"
        if is_news:
            log.warning("%s, as asked from %s", message, client_host(request))
        return {
            "message": message,
            "current_prefill_instances": list(map(str, admin.pools["prefill"].endpoints)),
            "current_decode_instances": list(map(str, admin.pools["decode"].endpoints)),
        }

    @app.post("/instances/add")
    async def add() -> dict[str, Any]:
        pool, specs = await read_change()
        # All or nothing.
        for spec in specs:
            if why := admin.why_not_added(pool, spec):
                raise ProxyError(400, why)
        for spec in specs:
            admin.add(pool, spec)
        return answer("added", specs)

    @app.post("/instances/drain")
    async def drain() -> dict[str, Any]:
        pool, specs = await read_change()
        endpoints = _members(admin, pool, specs)
        is_news = not all(endpoint.lifecycle.is_drained for endpoint in endpoints)
        for endpoint in endpoints:
            admin.drain(endpoint)
        waiting = sum(map(admin.requests_that_need, endpoints))
        is_empty = not waiting and all(map(admin.has_withdrawn, endpoints))
        return answer("drained", specs, is_news) | {"empty": is_empty, "open_requests": waiting}

    @app.post("/instances/remove")
    async def remove() -> dict[str, Any]:
        pool, specs = await read_change()
        present = [spec for spec in specs if not admin.is_removed(spec.address)]
        endpoints = _members(admin, pool, present)
        if rest := {node for one in endpoints for node in admin.group_of(one)}.difference(
            endpoints
        ):
            others = ", ".join(sorted(str(node.address) for node in rest))
            raise ProxyError(400, f"a group is removed as one: name {others} too", "instances")
        for endpoint in endpoints:
            admin.remove(endpoint)
        return answer("removed", specs)


def _parse(body: RequestBody, admin: Admin) -> tuple[Pool | None, list[EndpointSpec]]:
    try:
        change = msgspec.json.decode(body.data, type=_Change)
        names = [change.instances] if isinstance(change.instances, str) else change.instances
        specs = list({spec.address: spec for spec in map(EndpointSpec.parse, names)}.values())
    except ValueError as error:
        raise ProxyError(400, f"cannot read the instances: {error}", "instances") from None
    if not specs:
        raise ProxyError(400, "the list of instances is empty", "instances")
    pools = admin.pools
    if change.type is not None and change.type not in pools:
        raise ProxyError(400, f"type is {change.type!r:.60}, not prefill or decode", "type")
    return pools.get(change.type or ""), specs


def _members(admin: Admin, pool: Pool | None, specs: list[EndpointSpec]) -> list[Endpoint]:
    endpoints = []
    for spec in specs:
        if not (found := [e for e in admin.find(spec.address) if not pool or e.role == pool.role]):
            raise ProxyError(404, _not_a_member(admin, pool, spec), "instances")
        endpoints += found
    return endpoints


def _not_a_member(admin: Admin, pool: Pool | None, spec: EndpointSpec) -> str:
    for node in admin.pools["decode"].endpoints.values():
        if node.heartbeat and str(spec.address) in (rank.address for rank in node.heartbeat.ranks):
            return (
                f"{spec.address} is a rank, and its group needs it: name its node, {node.address}"
            )
    return f"{spec.address} is not a {f'{pool.role} ' if pool else ''}member of this front door"
