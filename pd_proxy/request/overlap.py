"""The hand-offs in which the decode leg is open while the prefill runs.

A decoder that waits for KV keeps its blocks until the prefiller has sent it, even if the request is
aborted meanwhile. So the prefill runs to its end unless we know that no decoder is waiting.
"""

import asyncio
import contextlib
import math
from enum import Enum, auto
from typing import Self

import msgspec

from pd_proxy.connectors.base import HandoffFacts, Mender
from pd_proxy.kv import release
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.legs.failure import Failure
from pd_proxy.request.handoff import PrefillerHandoff
from proxy_core.api.events import Event
from proxy_core.api.notes import ODD_EVENT
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import Cause, ProxyError
from proxy_core.family.requests import Json
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.stream import ParsedReply, Stream, first_output
from proxy_core.scheduling.load import Reservation

# KV can reach the decoder just before the prefiller's reply, with its `usage`, reaches us.
_PREFILL_REPLY_GRACE = 0.1
_TIME_FOR_A_CHECK = 5.0
_OBJECT = msgspec.json.Decoder(Json)


class _Decoder(Enum):
    """How far the decode leg has got."""

    UNOPENED = auto()
    OPEN = auto()
    HAS_OUTPUT = auto()


class OverlappingHandoff(PrefillerHandoff):
    """Runs the prefill in a task of its own, which starts once the decode leg is open."""

    _resources: contextlib.ExitStack  # of the prefill, which may outlive the attempt
    _task: asyncio.Task[None] | None = None  # set only while the prefill runs
    _decoder = _Decoder.UNOPENED
    _is_decoder_waiting = False  # for KV, in blocks that it has set aside
    _has_prefill_failed = False

    def __enter__(self) -> Self:
        self._resources = contextlib.ExitStack()
        return self

    async def _prepare(self) -> HandoffFacts:
        """Do what must come before the decode leg, and return the facts for its patch."""
        raise NotImplementedError

    async def _run_prefill(self, lease: KvLease) -> None:
        raise NotImplementedError

    async def prefill(self) -> Patch:
        facts = await self._prepare()
        patch = self._parts.connector.decode_patch(facts)
        assert patch is not None  # only a prefiller's reply can show that there is no KV
        self.lease = self._parts.leases.begin(self._parts.lease_rules)
        return patch

    async def first_output(self) -> Reply | Stream:
        lease, leg = self.lease, self._decode.offer.leg
        assert lease is not None
        self._decoder = _Decoder.OPEN
        self._task = task = asyncio.create_task(self._run_prefill(lease))
        task.add_done_callback(self._prefill_ended)
        try:
            output = await first_output(leg)
        except asyncio.CancelledError:
            if self._leave_running(lease, task, has_client_left=True):
                leg.hand_over()
            raise
        except ProxyError as error:
            if error.cause is Cause.UNSENT:
                self._stop(lease)
            else:
                self._leave_running(lease, task, has_client_left=False)
            raise
        self._decoder = _Decoder.HAS_OUTPUT
        leg.set_deadline(math.inf)
        return output

    async def settle(self, output: Reply | Stream) -> None:
        # A decoder that reports the prefill itself spares a stream the wait.
        can_go_on = self._parts.connector.decoder_reports_prefill and isinstance(output, Stream)
        if self._task and self._prefill.has_begun and not can_go_on:
            patience = _TIME_FOR_A_CHECK if self._prefill.awaits_check else _PREFILL_REPLY_GRACE
            await asyncio.wait([self._task], timeout=patience)
        if self._prefill.awaits_check:
            self._decode.forget_cache()
            message = "the prefiller has not shown that its KV is of this prompt"
            raise ProxyError(502, message, cause=Cause.STALE)
        await super().settle(output)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._decoder is _Decoder.UNOPENED:
            self._resources.close()
            if self.lease:
                self._parts.leases.end(self.lease, Outcome.VOID)
        elif self._decoder is _Decoder.HAS_OUTPUT and self.lease:
            self._stop(self.lease)

    def _prefill_ended(self, task: asyncio.Task[None]) -> None:
        # The task's traceback refers to us, and the cycle would keep the prompt until a full GC.
        self._task = None
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not isinstance(error, ProxyError):
            error = ProxyError.internal(error)
        # A decoder that has output has had its KV, whatever became of the prefiller after that.
        if self._decoder is _Decoder.OPEN and not task.cancelled():
            if isinstance(error, ProxyError):
                self._has_prefill_failed = True
                self._decode.offer.leg.fail(error)
            else:
                self._decode.expect_output()
        self._resources.close()

    def _stop(self, lease: KvLease) -> None:
        """No decoder waits any more."""
        if self._task:
            self._task.cancel()
        outcome = Outcome.STRANDED if lease.may_be_kept else Outcome.VOID
        self._parts.leases.end(lease, outcome, "its decoder refused the request")

    def _leave_running(
        self, lease: KvLease, task: asyncio.Task[None], has_client_left: bool
    ) -> bool:
        """Give the prefill to the releaser. Return False if it is stopped instead."""
        # Where engines keep no KV for a hand-off, no decoder is left waiting for it.
        if not self._parts.connector.kv_lease:
            self._stop(lease)
            return False
        why, size = "one of its two legs failed", self._facts.exchange.body.size
        work = self._see_through(lease, task, has_client_left)
        # The decoder keeps its blocks meanwhile. But after a failure, the retry needs the slot.
        slot = self._assignment.reservation.hand_over() if has_client_left else None
        if not (running := self._parts.releaser.take_over(lease, work, why, size, slot)):
            task.cancel()
            return False
        self._work.note_left_running(running)
        return True

    async def _see_through(
        self, lease: KvLease, task: asyncio.Task[None], has_client_left: bool
    ) -> None:
        try:
            if has_client_left:
                with self._decode.offer.leg as leg:
                    await release.linger(leg)
            if not self._is_decoder_waiting:
                # It may have taken its blocks just before the leg closed.
                await asyncio.wait([task], timeout=release.LINGER)
            if self._is_decoder_waiting:
                await asyncio.wait([task])
        finally:
            task.cancel()
        if has_client_left and not self._has_prefill_failed:
            outcome = Outcome.RELEASED if self._is_decoder_waiting else Outcome.VOID
            self._parts.leases.end(lease, outcome)


class ConcurrentHandoff(OverlappingHandoff):
    """Chooses the prefiller first, and then sends both legs at once."""

    # `_prepare` sets these.
    _reservation: Reservation[Rank] | None = None
    _prefill_patch: Patch
    _mend: Mender | None
    _prefill_reply: Event | None = None  # kept only for `_mend`

    async def _prepare(self) -> HandoffFacts:
        connector = self._parts.connector
        self._mend = connector.reply_mender(self._facts.exchange)
        if connector.decoder_reports_prefill:
            self._assignment.usage.trust_decoder()
        self._reservation = self._resources.enter_context(await self._prefill.reserve())
        facts = await self._prefill.introduce(self._reservation, self._facts)
        self._prefill_patch = connector.prefill_patch(facts)
        self._is_decoder_waiting = True
        # If it dies, its decoder's error can reach us before its own.
        self._assignment.request.history.note_prefiller(facts.prefiller)
        return facts

    async def _run_prefill(self, lease: KvLease) -> None:
        assert self._reservation is not None
        reply = await self._prefill.run(self._reservation, self._prefill_patch, lease)
        self._prefill_reply = reply if self._mend else None

    async def first_output(self) -> Reply | Stream:
        output = await super().first_output()
        if not (self._mend and isinstance(output, ParsedReply)):
            return output
        if self._task:
            await asyncio.wait([self._task])
        try:
            of_prefiller = _OBJECT.decode(self._prefill_reply.raw if self._prefill_reply else b"")
            self._mend(of_prefiller, reply := _OBJECT.decode(output.body))
        except ODD_EVENT:
            message = "the prefiller's part of the reply is missing, or does not fit the decoder's"
            raise ProxyError(502, message, cause=Cause.FAILED) from None
        body = msgspec.json.encode(reply)
        return ParsedReply(output.head, body, self._decode.offer.leg.reader.whole(body))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._reservation and isinstance(error, Failure) and error.cause is not Cause.FINAL:
            self._parts.bootstraps.forget(self._reservation.rank.endpoint)
        super().__exit__(kind, error, trace)


class DecodeFirstHandoff(OverlappingHandoff):
    """Waits for the decoder to call back with its blocks, and then has a prefiller fill them."""

    _has_prefiller = False
    # `_prepare` sets these.
    _called: asyncio.Future[bytes]
    _silence: str  # the words for a decoder that has not called back

    async def _prepare(self) -> HandoffFacts:
        callbacks, decoder = self._parts.callbacks, self._decode.rank.endpoint
        address = await callbacks.address_for(decoder)
        self._silence = f"{decoder.label} did not call back at {address.url}"
        url, self._called = self._resources.enter_context(callbacks.expect(address))
        self._facts = msgspec.structs.replace(self._facts, callback_url=url)
        return self._facts

    async def _run_prefill(self, lease: KvLease) -> None:
        patience = self._parts.signal_timeout
        try:
            callback = await asyncio.wait_for(asyncio.shield(self._called), patience)
        except TimeoutError:
            advice = "if it cannot reach us there, set --advertise"
            message = f"{self._silence} in {patience:g} s; {advice}"
            raise ProxyError(504, message, cause=Cause.SILENT) from None
        self._is_decoder_waiting = True
        facts = msgspec.structs.replace(self._facts, callback=callback)
        # Any prefiller can fill the blocks, so one that fails is replaced under the same decode.
        while True:
            try:
                return await self._prefill_once(facts, lease)
            except Failure as failure:
                # A prefiller that timed out is not replaced. It could still write into the blocks
                # after another request has taken them.
                if lease.outcome or failure.status == 504:
                    raise
                if not await self._parts.recovery.may_retry(self._assignment.request, failure):
                    raise failure.correct_cause(Cause.FINAL) from None

    async def _prefill_once(self, facts: HandoffFacts, lease: KvLease) -> None:
        with await self._prefill.reserve() as reservation:
            self._has_prefiller = True
            facts = await self._prefill.introduce(reservation, facts)
            patch = self._parts.connector.prefill_patch(facts)
            await self._prefill.run(reservation, patch, lease)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        super().__exit__(kind, error, trace)
        parts, decoder = self._parts, self._decode.rank.endpoint
        if self._has_prefiller:
            parts.kv_flow.note_working(decoder)
        elif not error:
            advice = "check its --kv-transfer-config and our --connector"
            message = f"{self._silence}, and prefilled for itself; {advice}"
            parts.note_missed(decoder, "no_callback", message)
