"""Tenants' limits hold for the whole service."""

from collections.abc import Callable

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.quotas import Quotas
from pd_proxy.tenancy.limits import Limits
from pd_proxy.tenancy.rates import Rates
from pd_proxy.tenancy.shared_limits import SharedLimits
from pd_proxy.tenancy.tenants import Tenants


def share_limits(doors: Doors, quotas: Quotas, tenants: Tenants) -> None:
    def new_limits(tenant: str, on_change: Callable[[], None]) -> Limits:
        return SharedLimits(on_change, tenant, rates, quotas.of(f"tenant/{tenant}"))

    doors.add(rates := Rates(doors.view, doors.hurry))
    tenants.use_limits(new_limits)
