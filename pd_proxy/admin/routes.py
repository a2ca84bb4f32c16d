"""The admin routes that act on whole deployments."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any
from urllib.parse import urlencode

import msgspec
from quart import Quart, request

from pd_proxy.admin.pausing import Failed, Pauses
from pd_proxy.admin.reloading import Reloader
from pd_proxy.check.check import check
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.report.findings import FAULT
from proxy_core.config.values import yes_or_no
from proxy_core.errors import ProxyError
from proxy_core.http import paths
from proxy_core.server.operators import Operators
from proxy_core.server.routes import control_answer
from proxy_core.status import CheckReport

# These fields of a query are for us. The engines get the rest.
_DEPLOYMENT, _HOLD_ONLY = "deployment", "hold_only"


def addressed(fleet: Fleet) -> tuple[list[Deployment], str]:
    """Return the deployments that the current request is for, and the query for their engines."""
    name = request.args.get(_DEPLOYMENT)
    return fleet.in_use if name is None else fleet.named(name), _query()


def _query() -> str:
    fields = request.args.items(multi=True)
    return urlencode([field for field in fields if field[0] not in (_DEPLOYMENT, _HOLD_ONLY)])


async def saving(fleet: Fleet) -> dict[str, object]:
    """Save an operator's change. Return the keys that tell whether a restart would keep it."""
    if why := await fleet.saved():
        return {"saved": False, "warning": f"this is in force, but is not saved: {why}"}
    return {"saved": True}


async def all_failures(calls: Iterable[Awaitable[Failed]]) -> Failed:
    return {url: why for failed in await asyncio.gather(*calls) for url, why in failed.items()}


def add_routes(
    app: Quart, fleet: Fleet, operators: Operators, reloader: Reloader, pauses: Pauses
) -> None:
    @app.post("/reload")
    async def reload() -> dict[str, Any]:
        operators.check_admin(request)
        outcome = await asyncio.shield(reloader.start())
        if outcome.error:
            raise ProxyError(400, f"nothing has changed: {outcome.error}")
        names = [deployment.name for deployment in fleet.in_use]
        return {"success": True, "deployments": names, "needs_restart": outcome.needs_restart}

    @app.post(paths.PAUSE)
    async def pause() -> tuple[dict[str, Any], int]:
        operators.check_admin(request)
        deployments = fleet.paused_with(name := request.args.get(_DEPLOYMENT))
        for deployment in deployments:
            deployment.family.probes.pause_mode(_query())
        try:
            hold_only = yes_or_no(request.args.get(_HOLD_ONLY, "no"))
        except ValueError as error:
            raise ProxyError(400, f"{_HOLD_ONLY}: {error}", _HOLD_ONLY) from None
        if name is None:
            fleet.memory.set_paused(True)
        failed = await pauses.pause(deployments, _query(), hold_only)
        status = "held until /resume" if failed else "paused"
        return control_answer(failed, status=status, **await saving(fleet))

    @app.post(paths.UNPAUSE)
    async def unpause() -> tuple[dict[str, Any], int]:
        operators.check_admin(request)
        deployments = fleet.paused_with(name := request.args.get(_DEPLOYMENT))
        fleet.memory.set_paused(False)
        failed = await pauses.unpause(deployments, _query(), is_whole=name is None)
        pending = sorted(address.url for address in fleet.memory.to_unpause)
        return control_answer(failed, status="resumed", pending=pending, **await saving(fleet))

    @app.get(paths.IS_PAUSED)
    async def is_paused() -> dict[str, bool]:
        operators.check_admin(request)
        deployments = fleet.paused_with(request.args.get(_DEPLOYMENT))
        return {"is_paused": any(one.agreed.gate.is_closed for one in deployments)}

    checking = asyncio.Lock()

    @app.post("/check")
    async def run_check() -> Any:
        operators.check_admin(request)
        deployments, _ = addressed(fleet)
        async with checking:
            checks = await asyncio.gather(*map(check, deployments))
        is_ok = not any(finding.level == FAULT for one in checks for finding in one.findings)
        return msgspec.to_builtins(CheckReport(is_ok, checks))
