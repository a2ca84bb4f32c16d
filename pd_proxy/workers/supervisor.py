"""The process that a front door with workers begins as. It serves no request.

It owns all of which a door has only one: the ports, the config file, the usage log, the connection
to the store, and the probes of engines.
"""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AsyncExitStack, closing
from pathlib import Path

from pd_proxy.admin.reloading import Edition, Reloads
from pd_proxy.config.configuration import Configuration
from pd_proxy.doors.hub import Hub
from pd_proxy.doors.joining import common_key, door_name
from pd_proxy.doors.messages import Signer, Worker, new_door_id
from pd_proxy.doors.store import Store
from pd_proxy.metering.records import USAGE_LOG, open_line_files
from pd_proxy.metering.trace_file import new_salt
from pd_proxy.ports import Ports, open_ports
from pd_proxy.storage.line_file import LineFile
from pd_proxy.workers import messages
from pd_proxy.workers.certificates import PortableCertificate
from pd_proxy.workers.child import Child
from pd_proxy.workers.connections import Dealer
from pd_proxy.workers.control import Gone
from pd_proxy.workers.crew import Crew
from pd_proxy.workers.findings import Findings
from pd_proxy.workers.lines import Echoes
from pd_proxy.workers.probes import Probes
from pd_proxy.workers.registrations import Registrations
from proxy_core.errors import StartupError
from proxy_core.observe.logs import said_by, set_log_level
from proxy_core.server.backlog import until_last_connection
from proxy_core.server.certificate import first_certificate
from proxy_core.server.process import Drain, on_hangup
from proxy_core.status import ConfigStatus
from proxy_core.tasks import running, spawn
from registry import clock, sockets
from registry.counter import total
from registry.hosts import Trust
from registry.listener import Answer
from registry.messages import BadMessage, Goodbye, Heartbeat

log = logging.getLogger(__name__)

# A worker that is further behind misses heartbeats, which are repeated.
_MOST_UNSENT_BYTES = 2**24
# A signal to the process group may reach a worker a moment before it reaches us.
_SIGNAL_SPREAD = 0.1
_DRAIN_SLACK = 1.0


@contextlib.asynccontextmanager
async def supervise(configuration: Configuration) -> AsyncIterator[Drain]:
    settings = configuration.process
    edition = _first_edition(configuration)
    async with AsyncExitStack() as stack:
        files = stack.enter_context(open_line_files(settings))
        context = stack.enter_context(sockets.new_context())
        ports = stack.enter_context(open_ports(configuration, context))
        scratch = stack.enter_context(_scratch())
        supervisor = Supervisor(edition, ports, files, scratch)
        await stack.enter_async_context(supervisor.running())
        if not supervisor.crew.failure:
            ports.announce(configuration)
            stack.enter_context(on_hangup(supervisor.start_reload))
            yield supervisor.drain
    if supervisor.crew.failure:
        raise StartupError(supervisor.crew.failure)


def _first_edition(configuration: Configuration) -> Edition:
    settings, certificate = configuration.process, None
    if first_certificate(settings.ssl_certfile, settings.ssl_keyfile) and settings.ssl_certfile:
        try:
            certificate = PortableCertificate(settings.ssl_certfile, settings.ssl_keyfile)
        except ValueError as error:
            raise StartupError(str(error)) from None
    return Edition(configuration, certificate, settings.operator_keys(), [])


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    try:
        directory = tempfile.TemporaryDirectory(prefix="lockstep-", dir=parent)
    except OSError as error:
        raise StartupError(f"--workers needs a temporary directory: {error}") from None
    with directory as path:
        yield Path(path)


class Supervisor:
    def __init__(
        self, edition: Edition, ports: Ports, files: dict[str, LineFile], scratch: Path
    ) -> None:
        self._first, settings = edition.configuration, edition.configuration.process
        self._edition, self._config_status = edition, ConfigStatus()
        self._ports, self._files, self._scratch = ports, files, scratch
        self._door_id, self._key = new_door_id(), common_key(settings.cluster_key)
        signer, url = Signer(self._key), settings.shared_state
        self._store = Store(url, signer, self._door_id) if url else None
        self._hub = Hub(self._door_id, signer, self._store)
        self._trace_salt = new_salt()
        self._http = Dealer(ports.http)
        self._telemetry = Dealer(ports.telemetry) if ports.telemetry else None
        self._registrations = Registrations(settings.lease)
        self._reloads = Reloads(self._first, self._apply, PortableCertificate)
        self._probes, self._findings, self._echoes = Probes(), Findings(), Echoes()
        self._member_hosts = _named_hosts(self._first)
        self._is_behind_balancer = False
        self._tasks: set[asyncio.Task[object]] = set()
        self.crew = Crew(settings.workers, self, self._http, self._telemetry)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The block begins once all workers serve, or `crew.failure` says why they cannot."""
        dealers = [one for one in (self._http, self._telemetry) if one]
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._probes.close)
            for dealer in dealers:
                stack.enter_context(closing(dealer))
            stack.enter_context(self._ports.registering(self._register, lambda: self._member_hosts))
            store_job = [self._store.run(self._hub)] if self._store else []
            await stack.enter_async_context(running(self._probes.own_freezes.run(), *store_job))
            await stack.enter_async_context(self.crew.running())
            for dealer in dealers:
                dealer.start()
            yield
            for dealer in dealers:
                dealer.stop_listening()
            await self.crew.stop()
            if self._store:
                await self._store.flush()

    async def drain(self) -> None:
        """All workers stay until the last has finished, since each may be needed by the others."""
        self.crew.replace_no_more()
        await asyncio.gather(*map(self._drain_one, self.crew.ready))

    def start_reload(self) -> None:
        self._spawn(self._reloads.reload())

    # What the crew calls.

    def introduce(self, child: Child, is_replacement: bool) -> None:
        start = messages.Start(
            me=Worker.new(self._door_id, door_name(self._ports.bound), child.number),
            first=self._first,
            edition=self._edition,
            config_status=self._config_status,
            bound=self._ports.bound,
            descriptors=child.descriptors,
            common_key=self._key,
            trace_salt=self._trace_salt,
            scratch=self._scratch,
            is_replacement=is_replacement,
        )
        for message in (start, *self._registrations.current(clock.now())):
            child.control.tell(message)

    def handle(self, child: Child, message: object) -> object:
        match message:
            case messages.NewLines(file, lines):
                for line in lines:
                    self._files[file].add_encoded(line)
            case messages.Probe(request, since):
                return self._probes.outcome_of(request, since)
            case messages.Claim(key, since):
                return self._findings.claim(key, since)
            case messages.Finding(key, claimed_at, result):
                self._findings.report(key, claimed_at, result)
            case messages.ToMember(number, data):
                self._registrations.answer(number, data)
            case messages.LogLine(level, text):
                if self._echoes.is_news(text, child.number, clock.now()):
                    log.log(level, "%s", text, extra=said_by("pd-proxy", child.number))
            case messages.Reload():
                # The worker that has asked may die, and its siblings must not be left halfway.
                return asyncio.shield(self._spawn(self._reloads.reload()))
            case messages.CannotStart(why):
                child.note_not_started(why)
            case messages.Signalled():
                self._spawn(self._retire(child))
            case messages.NoMoreConnections():
                return self._hand_no_more_to(child)
        return None

    async def carry(self, child: Child) -> None:
        await self._hub.serve(child.hub_socket)

    async def check(self, child: Child) -> None:
        usage_log, listeners = self._files.get(USAGE_LOG), self._ports.listeners
        check = messages.Check(
            self._is_behind_balancer,
            self._ports.hosts.refusals.status(),
            total([one.dropped for one in listeners], BadMessage.KINDS),
            usage_log.status() if usage_log else None,
        )
        try:
            report = await child.control.ask(check)
        except Gone:
            return
        if child.is_ready and not child.is_retiring:
            self._member_hosts = report.member_hosts
            self._is_behind_balancer |= report.is_behind_balancer

    def _register(self, message: Heartbeat | Goodbye, answer: Answer, trust: Trust) -> None:
        registration = self._registrations.add(message, answer, trust, clock.now())
        for child in self.crew.children.values():
            if child.control.unsent_bytes < _MOST_UNSENT_BYTES:
                child.control.tell(registration)

    async def _apply(self, new: Edition | None, status: ConfigStatus) -> None:
        self._config_status = status
        if new:
            set_log_level(new.configuration.process.log_level)
            # A file that no longer names a certificate leaves the one that is in use.
            self._edition = new._replace(certificate=new.certificate or self._edition.certificate)

        async def apply_at(child: Child) -> None:
            try:
                await child.control.ask(messages.Apply(new, status))
            except Gone:
                child.kill()  # its replacement starts with the new edition
            await self.check(child)

        await asyncio.gather(*map(apply_at, self.crew.children.values()))

    async def _drain_one(self, child: Child) -> None:
        timeout = self._edition.configuration.process.drain_timeout + _DRAIN_SLACK
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.drain(self._is_behind_balancer), timeout)

    async def _retire(self, child: Child) -> None:
        """Drain and replace a worker, if it alone was signalled."""
        await self.crew.has_started.wait()
        await asyncio.sleep(_SIGNAL_SPREAD)
        if not (self.crew.is_ending or child.is_retiring):
            child.retire()
            if child.is_ready:
                await self._drain_one(child)
            await self.crew.stop_one(child)

    async def _hand_no_more_to(self, child: Child) -> None:
        others = (one for one in self.crew.ready if one is not child)
        is_last = not any(one.takes_from(self._http) for one in others)
        if is_last and self.crew.is_ending and self._ports.http.fileno() >= 0:
            await until_last_connection(self._ports.http)
            self._http.stop_listening()
        child.leave(self._http)

    def _spawn(self, work: Coroutine[None, None, object]) -> asyncio.Task[object]:
        self._tasks.add(task := spawn(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _named_hosts(configuration: Configuration) -> list[str]:
    """Until a worker tells us, these are the hosts that may register."""
    specs = [s for one in configuration.deployments.values() for s in (*one.prefill, *one.decode)]
    return [at.host for spec in specs for at in (spec.address, spec.kv_address) if at]
