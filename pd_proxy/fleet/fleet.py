"""All the deployments of one front door, and changing them while it runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, closing

from pd_proxy.config.settings import Settings
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.discovery.roster import Named
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.gates import Gates
from pd_proxy.fleet.memory import Memory
from pd_proxy.fleet.rosters import Rosters
from pd_proxy.fleet.sharing import Sharing, keep_sending_on
from pd_proxy.fleet.state import DeploymentState, Shared
from pd_proxy.fleet.store import Remembered
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.observe.series import DEFAULT_DEPLOYMENT
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.hosts import Trust
from registry.listener import Answer
from registry.messages import Goodbye, Heartbeat

log = logging.getLogger(__name__)

_MOST_CAPTURED_NAMES = 256
_POLL = 0.25
_LOOK_INTERVAL = 1.0


class Fleet:
    """Starts, reconfigures and retires deployments, and passes each heartbeat to the right one."""

    def __init__(self, shared: Shared) -> None:
        # In the order in which a request is offered to them. A reload replaces the whole list.
        self.deployments: list[Deployment] = []
        self._catalogs: list[Catalog] = []
        self.with_globs: list[Catalog] = []  # those that have glob aliases
        # The members have been asked about these. An agent's every request must not wait for that.
        self.captured_names: set[str] = set()
        # This also has those that a reload has removed, until their last request has ended.
        self.states: dict[str, DeploymentState] = {}
        self.memory = Memory(shared.settings, shared.doors)
        self.sharing = Sharing()
        self.strays = ThrottledCounter(log, "deployment")
        self._shared = shared
        self._latest: dict[str, Deployment] = {}
        # The deployments, and those that a reload has removed but that still have requests.
        self.every: Collection[Deployment] = self._latest.values()
        self.doors, self.directives = doors, directives = shared.doors, self.memory.directives
        self.gates = Gates(directives, doors, self.every)
        self.rosters = (
            Rosters(directives, doors, lambda: self.deployments) if doors.is_shared else None
        )
        self._wanted: set[str] = set()
        self._tokens_of_the_retired = 0
        self._watchers: list[Callable[[DeploymentState], None]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def note_captured(self, name: str) -> None:
        # Clients can make up any number of names.
        if len(self.captured_names) >= _MOST_CAPTURED_NAMES:
            self.captured_names.clear()
        self.captured_names.add(name)

    @property
    def in_use(self) -> list[Deployment]:
        """The deployments, without an empty `default` that only stands by for heartbeats."""
        return [one for one in self.deployments if not _stands_by(one)] or self.deployments

    def named(self, name: str | None) -> list[Deployment]:
        """Return the deployment of that name, or all if there is no name. Raises a 404."""
        if found := [one for one in self.deployments if name in (None, one.name)]:
            return found
        raise self.no_such(name)

    def no_such(self, name: str | None) -> ProxyError:
        names = ", ".join(one.name for one in self.deployments)
        return ProxyError(404, f"there is no deployment {name!r:.80}, only {names}", "deployment")

    def on_new_state(self, watch: Callable[[DeploymentState], None]) -> None:
        """Call `watch` with each deployment's state, now or before it has any request."""
        self._watchers.append(watch)
        for state in self.states.values():
            watch(state)

    def output_tokens(self) -> int:
        of_states = sum(state.local.meter.output_tokens for state in self.states.values())
        return self._tokens_of_the_retired + of_states

    @asynccontextmanager
    async def running(self, settings: dict[str, Settings]) -> AsyncIterator[None]:
        with closing(self.memory), closing(self.gates):
            async with asyncio.TaskGroup() as self._group:
                self._prepare(settings)
                self._switch_to(settings)
                self._start(self._keep_looking())
                self._start(keep_sending_on(self.every, lambda: self.deployments))
                # Each task must have begun, or else cancelling it would close nothing.
                await asyncio.sleep(0)
                yield
                self.save()
                for task in self._tasks:
                    task.cancel()

    async def reconfigure(self, settings: dict[str, Settings]) -> None:
        """Probe the new members first, and then change everything in one step."""
        self._prepare(settings)
        rosters = {self.states[name].local.roster: _members(one) for name, one in settings.items()}
        await asyncio.gather(*(roster.look_ahead_at(named) for roster, named in rosters.items()))
        self._switch_to(settings)

    def receive(self, message: Heartbeat | Goodbye, answer: Answer, trust: Trust) -> None:
        """Take in a registration. `trust` is what its sender and its address have shown."""
        states = list(self.states.values())
        homes = self._homes_of(message) if isinstance(message, Heartbeat) else states
        for state in states:
            if state in homes:
                is_new = not state.local.roster.knows(message.http_address)
                state.local.membership.receive(message, answer, trust)
                if is_new and self.rosters and state.local.roster.knows(message.http_address):
                    self.rosters.follow()
                continue
            # The address has passed to another deployment, and must not serve this one's requests.
            for endpoint in state.local.roster.find(message.http_address):
                if last := endpoint.heartbeat:
                    goodbye = Goodbye(last.role, last.http_address, last.incarnation)
                    state.local.membership.receive(goodbye, answer, trust)

    def _homes_of(self, heartbeat: Heartbeat) -> list[DeploymentState]:
        address, name = heartbeat.http_address, heartbeat.deployment or DEFAULT_DEPLOYMENT
        # An operator's word beats the sender's own.
        naming = [
            s for s in self.states.values() if any(e.named for e in s.local.roster.find(address))
        ]
        if any(state.name in self._wanted for state in naming):
            return naming
        if name in self.states:
            return [*naming, self.states[name]]
        why = f"{address} asks to join the deployment {name!r:.80}, which we do not have"
        self.strays.add("deployment", why)
        return naming

    def follow_directives(self) -> None:
        if self.rosters:
            self.rosters.follow()
        self.gates.follow()
        for name, state in self.states.items():
            state.agreed.gate.adapters.follow(self.memory.adapters.of(name))
        self.save()

    def save(self) -> None:
        """Have the state file written, without waiting for that."""
        self.memory.save(self._all_remembered())

    async def saved(self) -> str:
        """Wait until a restart would keep everything. Otherwise return why it would not."""
        self.save()
        return await self.memory.why_unsaved()

    def _all_remembered(self) -> dict[str, Remembered]:
        return {name: self._remembered(self.states[name]) for name in self._latest}

    def _remembered(self, state: DeploymentState) -> Remembered:
        if state.name in self._wanted:
            return Remembered.of(state)
        # The drains of the members that have moved out are their new deployments' now.
        moved = {at for one in self.deployments for at in _addresses(one)}
        return Remembered.of(state).without_drains_of(moved)

    def end_requests(self) -> None:
        self._shared.telemetry.close()
        for state in self.states.values():
            state.end_requests()

    def _prepare(self, settings: dict[str, Settings]) -> None:
        self._wanted |= settings.keys()
        for name, one in settings.items():
            if name not in self.states:
                state = self.states[name] = DeploymentState(name, self._shared, one.engine_api_key)
                for watch in self._watchers:
                    watch(state)
                self._start(self._run(state))

    def _switch_to(self, settings: dict[str, Settings]) -> None:
        before = {one.name: _addresses(one) for one in self.deployments}
        named = {name: one.local.roster.configured() for name, one in self._latest.items()}
        new = [self.states[name] for name in settings if name not in self._latest]
        self.deployments = [self._apply(self.states[name], one) for name, one in settings.items()]
        self._catalogs = [one.catalog for one in self.deployments]
        self.with_globs = [one for one in self._catalogs if one.has_globs]
        self.captured_names.clear()
        self._wanted = set(settings)
        arrivals = {
            one.state: _addresses(one) - before.get(one.name, set()) for one in self.deployments
        }
        self._carry_drains(arrivals, before)
        if self.rosters and not (before or self.memory.has_loaded_directives):
            self.rosters.adopt(self.memory.absent | self._all_remembered())
        if self.rosters:
            for name in named.keys() & settings.keys():
                now = self.states[name].local.roster.configured()
                self.rosters.note_reload(name, now - named[name], named[name] - now)
        self.follow_directives()
        if new:
            self.memory.report(new)

    def _carry_drains(
        self, arrivals: dict[DeploymentState, set[Address]], before: dict[str, set[Address]]
    ) -> None:
        """A member that has moved to another deployment stays drained, also over a restart."""
        arrived = set[Address]().union(*arrivals.values())
        drained = self.memory.take_drains(arrived)
        for state in self.states.values():
            cordons = state.agreed.cordons
            for address in arrived.intersection(cordons.drains()):
                if not state.local.roster.find(address):
                    cordons.end_drain(address)
                    drained.add(address)
                elif address in before.get(state.name, ()):
                    drained.add(address)
        for state, addresses in arrivals.items():
            for address in addresses & drained:
                state.local.roster.drain(address)

    def _apply(self, state: DeploymentState, settings: Settings) -> Deployment:
        before = self._latest.get(state.name)
        if before and before.settings == settings:
            return before
        deployment = self._latest[state.name] = Deployment(state, settings, lambda: self._catalogs)
        unusable = deployment.take_effect(before)
        remembered = Remembered() if before else self.memory.recall(state.name)
        if not before:
            state.agreed.cordons.restore(*remembered.cordons())
            state.local.kv_store.restore(remembered.tracer)
            state.local.seat_watch.restore(remembered.seats)
            state.agreed.gate.count_up_to(remembered.pauses)
        if dropped := unusable + state.local.roster.configure(_members(settings)):
            self._start(_let_go_later(state, dropped))
        for member in remembered.members():
            state.local.roster.restore(member)
        return deployment

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := self._group.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, state: DeploymentState) -> None:
        async with state.running():
            while state.name in self._wanted or state.has_work:
                await asyncio.sleep(_LOOK_INTERVAL)
            log.info("deployment %s has ended its last request, and is gone", state.name)
            self.memory.keep(state.name, self._remembered(state))
            del self.states[state.name], self._latest[state.name]
            self._tokens_of_the_retired += state.local.meter.output_tokens

    async def _keep_looking(self) -> None:
        # Heartbeats bring members, and confirm and end drains. So not every change is a directive.
        while True:
            await asyncio.sleep(_LOOK_INTERVAL)
            if self.rosters:
                self.rosters.look()
            self.follow_directives()


def _stands_by(deployment: Deployment) -> bool:
    membership = deployment.local.membership
    return deployment.name == DEFAULT_DEPLOYMENT and not (membership.endpoints() or membership.lost)


def _addresses(deployment: Deployment) -> set[Address]:
    return {endpoint.address for endpoint in deployment.local.membership.endpoints()}


def _members(settings: Settings) -> list[Named]:
    prefillers = [Named("prefill", spec) for spec in settings.prefill]
    return prefillers + [Named("decode", spec) for spec in settings.decode]


async def _let_go_later(state: DeploymentState, dropped: list[Endpoint]) -> None:
    earlier = set(state.local.open_requests.timelines())
    while earlier := earlier.intersection(state.local.open_requests.timelines()):
        await asyncio.sleep(_POLL)
    state.local.membership.let_go(dropped)
