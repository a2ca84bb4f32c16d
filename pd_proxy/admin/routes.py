"""The admin routes that act on whole deployments."""

import asyncio
from typing import Any
from urllib.parse import urlencode

import msgspec
from quart import Quart, request

from pd_proxy.admin import reach
from pd_proxy.admin.engines import Failed
from pd_proxy.admin.other_reloads import OtherReloads
from pd_proxy.admin.pausing import Pauses
from pd_proxy.admin.reloading import Reloader
from pd_proxy.admin.takeover import Intent
from pd_proxy.check.check import check
from pd_proxy.fleet.directives import EVERY_DEPLOYMENT, Kind
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.report.findings import FAULT
from proxy_core.config.values import yes_or_no
from proxy_core.endpoints import control
from proxy_core.errors import ProxyError
from proxy_core.http import paths
from proxy_core.server.operators import Operators
from proxy_core.server.routes import control_answer
from proxy_core.status import CheckReport
from proxy_core.tasks import spawn

# These fields of a query are for us. The engines get the rest.
_DEPLOYMENT, _HOLD_ONLY = "deployment", "hold_only"
_HELD = "held until /resume"


def _query() -> str:
    fields = request.args.items(multi=True)
    return urlencode([field for field in fields if field[0] not in (_DEPLOYMENT, _HOLD_ONLY)])


async def tell_engines(fleet: Fleet, pauses: Pauses, what: control.Control) -> Failed:
    """Pass the current request on to the engines of every front door."""
    if what.clears_caches:
        await reach.check(fleet.doors)
    name = request.args.get(_DEPLOYMENT)
    intent = Intent([EVERY_DEPLOYMENT if name is None else name])
    if name == EVERY_DEPLOYMENT or not (told := await pauses.engines.tell(what, _query(), intent)):
        raise fleet.no_such(name)
    return told.failed


def add_routes(
    app: Quart, fleet: Fleet, operators: Operators, reloader: Reloader, pauses: Pauses
) -> None:
    doors, other_reloads = fleet.doors, OtherReloads(fleet.doors, reloader)
    reach.answer_the_others(fleet)

    @app.post("/reload")
    async def reload() -> tuple[dict[str, Any], int]:
        operators.check_admin(request)
        await reach.check(doors)
        outcome = await asyncio.shield(reloader.start())
        if outcome.error:
            raise ProxyError(400, f"nothing has changed: {outcome.error}")
        answer = await asyncio.shield(spawn(other_reloads.run()))
        names = [deployment.name for deployment in fleet.in_use]
        return answer | {"deployments": names}, 200 if answer["success"] else 500

    @app.post(paths.PAUSE)
    async def pause() -> tuple[dict[str, Any], int]:
        operators.check_admin(request)
        try:
            hold_only = yes_or_no(request.args.get(_HOLD_ONLY, "no"))
        except ValueError as error:
            raise ProxyError(400, f"{_HOLD_ONLY}: {error}", _HOLD_ONLY) from None
        failed = await pauses.pause(request.args.get(_DEPLOYMENT), _query(), hold_only)
        status = _HELD if failed else "paused"
        return control_answer(failed, status=status, **await reach.outcome(fleet))

    @app.post(paths.UNPAUSE)
    async def unpause() -> tuple[dict[str, Any], int]:
        operators.check_admin(request)
        failed = await pauses.unpause(name := request.args.get(_DEPLOYMENT), _query())
        is_held = any(
            name in (None, o.key.deployment) for o in fleet.directives.in_force(Kind.PAUSE)
        )
        status = _HELD if failed and is_held else "resumed"
        pending = sorted(address.url for address in pauses.latecomers.pending())
        return control_answer(failed, status=status, pending=pending, **await reach.outcome(fleet))

    @app.get(paths.IS_PAUSED)
    async def is_paused() -> dict[str, bool]:
        operators.check_admin(request)
        await doors.caught_up()
        return {"is_paused": pauses.is_paused(request.args.get(_DEPLOYMENT))}

    checking = asyncio.Lock()

    @app.post("/check")
    async def run_check() -> Any:
        operators.check_admin(request)
        name = request.args.get(_DEPLOYMENT)
        deployments = fleet.in_use if name is None else fleet.named(name)
        async with checking:
            checks = await asyncio.gather(*map(check, deployments))
        is_ok = not any(finding.level == FAULT for one in checks for finding in one.findings)
        return msgspec.to_builtins(CheckReport(is_ok, checks))
