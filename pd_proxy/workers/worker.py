"""One worker: it serves what its supervisor hands it, and ends when that says so or has gone."""

import asyncio
import contextlib
import functools
import logging
import os
import shutil
import signal
import socket
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AsyncExitStack

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.hub import ToHub
from pd_proxy.doors.messages import Signer
from pd_proxy.metering.records import TRACE_FILE, USAGE_LOG, Records
from pd_proxy.metering.trace_file import TraceFile
from pd_proxy.service import Supplies, assembled
from pd_proxy.workers import messages
from pd_proxy.workers.child import SIGNALS
from pd_proxy.workers.connections import Inlet
from pd_proxy.workers.control import Control, Gone
from pd_proxy.workers.lines import LogDiversion, SentLines
from proxy_core.endpoints.asking import Outcome, Request
from proxy_core.errors import StartupError
from proxy_core.observe.logs import start_logging
from proxy_core.server.backlog import has_backlog
from proxy_core.server.process import Drain, on_stop_signal
from proxy_core.status import ConfigStatus
from proxy_core.tasks import running
from registry import sockets
from registry.counter import ThrottledCounter
from registry.hosts import Hosts
from registry.messages import BadMessage

log = logging.getLogger(__name__)

# When a door starts, no sibling serves meanwhile, so an engine that is silent must not delay it.
_FIRST_PROBES = 1.0
_LAST_WORDS = 5.0
_POLL = 0.005


async def work(descriptor: int) -> None:
    supervisor = os.getppid()
    with contextlib.closing(await Control.over(socket.socket(fileno=descriptor))) as control:
        # It may have been sent to the whole process group, so only the supervisor acts on a signal.
        on_stop_signal(lambda: control.tell(messages.Signalled()))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if not isinstance(start := await control.first_note(), messages.Start):
            return
        try:
            await _Worker(control, start).run()
        except StartupError as error:
            control.tell(messages.CannotStart(str(error)))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(control.flush(), _LAST_WORDS)
        if os.getppid() != supervisor:
            shutil.rmtree(start.scratch, ignore_errors=True)


class _Worker:
    def __init__(self, control: Control, start: messages.Start) -> None:
        self._control, self._start = control, start
        self._settings = settings = start.first.process
        self._diversion = LogDiversion(control)
        level = start.edition.configuration.process.log_level
        start_logging("pd-proxy", level, settings.log_format, start.me.number)
        logging.root.handlers[0].addFilter(self._diversion)
        if start.is_replacement:
            self._diversion.pass_on_from(logging.WARNING)  # only to us are the members new
        self._hosts = Hosts(settings.allow_network)
        self._dropped = ThrottledCounter(log, *BadMessage.KINDS)
        self._usage_log = SentLines(control, USAGE_LOG)
        self._traces = SentLines(control, TRACE_FILE)
        self._inlet = Inlet(fileno=start.descriptors.http)
        self._must_stop = asyncio.Event()
        self._draining: asyncio.Task[None] | None = None
        self._drain: asyncio.Future[Drain] = asyncio.Future()  # it is set once we can serve

    async def run(self) -> None:
        start = self._start
        async with AsyncExitStack() as stack:
            stack.callback(self._usage_log.send)
            stack.callback(self._traces.send)
            stack.callback(self._hosts.close)
            supplies = self._supplies(stack.enter_context(sockets.new_context()))
            self._service = service = await stack.enter_async_context(
                assembled(start.first, start.edition.configuration, supplies)
            )
            reloader = service.proxy.reloader
            reloader.leave_to(self._reload)
            reloader.take_over(start.edition)
            await reloader.apply(None, start.config_status)
            await stack.enter_async_context(running(self._listen()))
            self._drain.set_result(await stack.enter_async_context(service.serving()))
            await self._must_stop.wait()
            if self._draining:
                self._draining.cancel()
                await asyncio.wait([self._draining])  # it uses the port, which is about to close

    def _supplies(self, context: sockets.Context) -> Supplies:
        start, settings = self._start, self._settings
        hub, _, telemetry = start.descriptors
        carrier = ToHub(socket.socket(fileno=hub))
        return Supplies(
            bound=start.bound,
            http_socket=self._inlet,
            until_last_connection=self._until_last_connection,
            telemetry_socket=None if telemetry is None else Inlet(fileno=telemetry),
            tls=start.edition.certificate,
            context=context,
            hosts=self._hosts,
            drop_counters=[self._dropped],
            records=Records(
                self._usage_log if settings.usage_log else None,
                TraceFile(self._traces, start.trace_salt) if settings.trace_file else None,
            ),
            doors=Doors(start.me, Signer(start.common_key), carrier, has_siblings=True),
            scratch=start.scratch,
            share_probe=self._share_probe,
            share_finding=self._share_finding,
        )

    async def _listen(self) -> None:
        await self._control.run(self._handle)
        log.warning("stopping, because the supervisor has gone")
        self._must_stop.set()

    def _handle(self, message: object) -> object:
        match message:
            case messages.Registration(number, said, trust):
                self._service.fleet.receive(said, functools.partial(self._answer, number), trust)
            case messages.GetReady():
                return self._get_ready()
            case messages.Check():
                return self._check(message)
            case messages.Apply(edition, status):
                return self._service.proxy.reloader.apply(edition, status)
            case messages.Drain(is_behind_balancer):
                self._note_balancer(is_behind_balancer)
                self._draining = asyncio.create_task(self._drain.result()())
                return self._draining
            case messages.Stop():
                self._must_stop.set()
        return None

    def _answer(self, number: int, data: bytes) -> None:
        self._control.tell(messages.ToMember(number, data))

    async def _get_ready(self) -> None:
        await asyncio.shield(self._drain)
        with contextlib.suppress(TimeoutError):
            patience = 2 * self._settings.probe_timeout
            async with asyncio.timeout(patience if self._start.is_replacement else _FIRST_PROBES):
                for state in list(self._service.fleet.states.values()):
                    await state.local.prober.until_all_probed()
        self._diversion.pass_on_from(logging.INFO)

    def _check(self, check: messages.Check) -> messages.Report:
        self._note_balancer(check.is_behind_balancer)
        self._hosts.refusals.note_elsewhere(check.refused)
        self._dropped.note_counts(check.dropped_messages)
        if check.usage_log:
            self._usage_log.note_status(check.usage_log)
        service = self._service
        return messages.Report(service.member_hosts(), service.shared.admission.is_behind_balancer)

    def _note_balancer(self, is_there: bool) -> None:
        if is_there:
            self._service.shared.admission.note_balancer()

    async def _share_probe(self, request: Request, since: float) -> Outcome | None:
        try:
            return await self._control.ask(messages.Probe(request, since))
        except Gone:
            return None

    async def _share_finding(
        self, key: Hashable, since: float, ask: Callable[[], Awaitable[object]]
    ) -> object:
        try:
            result, claimed_at = await self._control.ask(messages.Claim(key, since))
        except Gone:
            return await ask()
        if result is None:
            self._control.tell(messages.Finding(key, claimed_at, result := await ask()))
        return result

    async def _reload(self) -> ConfigStatus:
        try:
            return await self._control.ask(messages.Reload())
        except Gone:
            return ConfigStatus(error="this worker's supervisor has gone")

    async def _until_last_connection(self) -> None:
        with contextlib.suppress(Gone):
            await self._control.ask(messages.NoMoreConnections())
            while has_backlog(self._inlet):
                await asyncio.sleep(_POLL)
