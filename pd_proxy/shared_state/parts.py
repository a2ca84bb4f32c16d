"""All that a worker shares. None of it is set up for a front door that runs alone."""

from pd_proxy.doors.quotas import Quotas
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import Shared
from pd_proxy.shared_state.adapters import SharedAdapters
from pd_proxy.shared_state.agreed import SharedDirectives
from pd_proxy.shared_state.briefing import Briefing
from pd_proxy.shared_state.caches import Caches
from pd_proxy.shared_state.clocks import Clocks
from pd_proxy.shared_state.kv import share_kv
from pd_proxy.shared_state.limits import share_limits
from pd_proxy.shared_state.order import OrderPart
from pd_proxy.shared_state.ranks import Ranks
from pd_proxy.shared_state.seats import SeatsPart
from pd_proxy.tenancy.tenants import Tenants
from registry import clock


def share(shared: Shared, fleet: Fleet, tenants: Tenants) -> None:
    """The parts of a snapshot are heard in this order."""
    doors = shared.doors
    doors.add(SharedDirectives(fleet.directives, fleet.follow_directives))
    doors.add(SharedAdapters(fleet.memory.adapters, fleet.follow_directives))
    quotas = Quotas(doors.view, doors.hurry, doors.has_siblings)
    doors.add(quotas)
    doors.add(Ranks(doors, fleet, quotas))
    doors.add(OrderPart(doors.view, doors.hurry, fleet.states))  # after the ranks' load
    doors.add(SeatsPart(fleet.states))
    share_limits(doors, quotas, tenants)
    share_kv(shared, fleet)
    doors.add(clocks := Clocks(clock.now()))
    Briefing(doors, fleet, Caches(doors, fleet, clocks).directory, clocks)
