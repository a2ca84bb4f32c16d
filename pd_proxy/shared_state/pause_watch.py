"""Watching the engines for a pause, while a worker cannot hear of one. See continuity.py."""

import logging
import math

from pd_proxy.doors.touch import Contact, Touch
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.kv.continuity import Continuity, last_running
from proxy_core.endpoints.endpoint import Endpoint

log = logging.getLogger(__name__)

_PROBE_INTERVAL = 1.0


class PauseWatch:
    """Feeds one deployment's `Continuity`, and holds its requests while its engines are paused."""

    def __init__(self, contact: Contact, fleet: Fleet, state: DeploymentState) -> None:
        self.continuity = Continuity(contact, state.agreed.gate.note_missed_pause)
        self._contact, self._fleet, self._state = contact, fleet, state
        self._is_away = self._is_holding = False
        self._probed_at = -math.inf
        # No request may be refused between a probe and our next look.
        for queue in state.summed.queues:
            queue.pool.subscribe(self._hold_if_paused)

    def look(self, now: float) -> None:
        is_in_touch, local = self.continuity.note_contact(now), self._state.local
        self._is_away = not is_in_touch and self._contact.touch(now) is not Touch.STARTING
        if self._is_away:
            members = local.membership.endpoints()
            if any(map(_is_paused, members)) and not any(m.lifecycle.can_serve for m in members):
                self.continuity.note_paused(now)
            else:
                self.continuity.note_running(last_running(members, now), now)
            if now > self._probed_at + _PROBE_INTERVAL:
                self._probed_at = now
                for member in members:
                    local.prober.probe_now(member)
        self._state.agreed.gate.set_pause_to_count(bool(self.continuity.private_name))
        self._hold_if_paused()

    def _hold_if_paused(self) -> None:
        if (must_hold := self._is_away and self._is_held_up()) != self._is_holding:
            self._is_holding = must_hold
            if must_hold:
                why = "its engines are paused, and we lack the shared state"
                log.warning("deployment %s holds its requests: %s", self._state.name, why)
            self._state.agreed.gate.suspect_pause(must_hold)

    def _is_held_up(self) -> bool:
        """Engines may be restarted during a pause, so it lasts until they serve again."""
        members = self._state.local.membership.endpoints()
        if not (self._is_holding or any(map(_may_be_paused, members))):
            return False
        ours = (one for one in self._fleet.deployments if one.state is self._state)
        return any(one.catalog.why_not_serving() for one in ours)


def _is_paused(member: Endpoint) -> bool:
    """A DP proxy says so only in words."""
    return not member.lifecycle.can_serve and "paused" in member.lifecycle.reason


def _may_be_paused(member: Endpoint) -> bool:
    """A DP proxy that sends us no heartbeats gives no reason for failing a probe."""
    is_unexplained = member.is_node and not (member.heartbeat or member.lifecycle.is_up)
    return _is_paused(member) or (is_unexplained and member.lifecycle.answers)
