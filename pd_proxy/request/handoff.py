"""Getting a prompt's KV to its decoder, with one leg after the other.

overlap.py has the hand-offs whose legs run at the same time.
"""

import asyncio
from dataclasses import dataclass
from typing import Self

from pd_proxy.connectors.base import Connector, HandoffFacts, HandoffMode
from pd_proxy.discovery.fixed_peers import FixedPeers
from pd_proxy.kv.flow import KvFlow
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.kv.lease_watch import LeaseRules, LeaseWatch
from pd_proxy.kv.release import PrefilledKv, Releaser, SpareKv
from pd_proxy.legs.failure import Failure
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.counters import Counters
from pd_proxy.request.decode import Decode
from pd_proxy.request.prefill import Prefill
from pd_proxy.request.recovery import Recovery
from pd_proxy.side_channels.bootstrap import Bootstraps
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import Cause, ProxyError, Reason, StartOver, for_log
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.relay.stream import Stream, first_output


@dataclass(frozen=True, kw_only=True)
class HandoffParts:
    """What a `Handoff` uses of its deployment."""

    connector: Connector
    mode: HandoffMode
    lease_rules: LeaseRules
    leases: LeaseWatch
    releaser: Releaser
    kv_flow: KvFlow
    fixed_peers: FixedPeers
    bootstraps: Bootstraps
    callbacks: Callbacks
    telemetry: Telemetry
    recovery: Recovery
    counters: Counters
    signal_timeout: float  # for a callback or a report

    def note_missed(self, endpoint: Endpoint, kind: str, message: str) -> None:
        """A hand-off has not come about, so the decoder may have computed the prompt."""
        self.counters.count_missed_handoff(kind, message)
        self.kv_flow.note_missed(endpoint, message)


class Handoff:
    """The part of an attempt that depends on the connector's mode.

    An attempt calls the methods in the order in which they stand here. However the `with` block
    ends, the lease has then ended, or is with the releaser, or is kept for the next attempt.
    """

    lease: KvLease | None = None  # None if the decoder computes the prompt itself

    def __enter__(self) -> Self:
        return self

    async def prefill(self) -> Patch:
        """Do what must come before the decode leg, and return that leg's patch."""
        raise NotImplementedError

    async def first_output(self) -> Reply | Stream:
        """Wait for the first output of the decode leg, which has just been opened."""
        raise NotImplementedError

    async def settle(self, output: Reply | Stream) -> None:
        """Raise unless the decoder's KV came from our prefill, and is that of its own prompt."""

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        pass


class LocalPrefill(Handoff):
    """No hand-off at all: the decoder computes the prompt."""

    def __init__(self, facts: HandoffFacts, decode: Decode) -> None:
        self._facts, self._decode = facts, decode

    async def prefill(self) -> Patch:
        return _plain_patch(self._facts)

    async def first_output(self) -> Reply | Stream:
        self._decode.expect_output()
        return await first_output(self._decode.offer.leg)


class PrefillerHandoff(Handoff):
    """What all the hand-offs that have a prefill leg share."""

    def __init__(
        self,
        parts: HandoffParts,
        assignment: Assignment,
        facts: HandoffFacts,
        prefill: Prefill,
        decode: Decode,
        spare: SpareKv,
    ) -> None:
        self._parts, self._assignment, self._facts = parts, assignment, facts
        self._prefill, self._decode, self._spare = prefill, decode, spare
        self._work = assignment.request.work

    async def settle(self, output: Reply | Stream) -> None:
        parts, prefill, assignment = self._parts, self._prefill, self._assignment
        if not self.lease:
            return
        opening = output.opening if isinstance(output, Stream) else []
        if not parts.connector.has_store:
            assignment.usage.expect_same_prompt(opening)
        if not (parts.connector.has_fixed_peers and prefill.prefiller):
            return
        said = [output.body] if isinstance(output, Reply) else [one.payload for one in opening]
        if not await parts.fixed_peers.has_pulled(
            prefill.prefiller, self._decode.rank, assignment.exchange.body, prefill.reply, said
        ):
            parts.leases.note_stranded("its decoder did not pull it")
            raise StartOver(Reason.OTHER_DECODER)


class SequentialHandoff(PrefillerHandoff):
    """Prefill, then decode. KV that reaches no decoder is kept for the next attempt."""

    _kv: PrefilledKv | None = None
    _is_with_releaser = False

    async def prefill(self) -> Patch:
        if kv := self._spare.kept:
            self._prefill.adopt(kv.prefiller, kv.usage, kv.reply)
            self._kv, self.lease = kv, kv.lease
            return kv.patch
        parts, connector = self._parts, self._parts.connector
        self.lease = lease = parts.leases.begin(parts.lease_rules)
        is_gated = parts.mode is HandoffMode.GATED
        facts = await (self._compute_until_stored(lease) if is_gated else self._compute(lease))
        if (patch := connector.decode_patch(facts)) is None:
            return self._do_without(lease, facts.prefiller.endpoint)
        if reported := connector.reported_lease(facts):
            parts.leases.note_reported(lease, *reported)
        self._kv = PrefilledKv(
            connector,
            facts.exchange,
            self._assignment.request.model,
            facts.prefiller,
            facts.decoder,
            patch,
            lease,
            facts.prefill_reply.usage,
            self._prefill.reply,
            self._work.note_left_running,
        )
        self._spare.keep(self._kv)
        if not is_gated:
            parts.kv_flow.note_working(facts.prefiller.endpoint)
        return self._prefill.with_ids(patch, facts.prefill_reply)

    async def first_output(self) -> Reply | Stream:
        lease, offer = self.lease, self._decode.offer
        self._spare.give_to_decoder()
        self._decode.expect_output()
        try:
            return await first_output(offer.leg)
        except asyncio.CancelledError as cancel:
            if self._kv and not offer.is_streamed:
                self._parts.leases.note_unstreamed_abort(self._kv.prefiller)
            if (kv := self._kv) and kv.lease.is_kept and self._parts.connector.kv_lease:
                slot, is_displaced = self._assignment.reservation, Reason.DISPLACED in cancel.args
                task = self._parts.releaser.let_decoder_read(
                    kv.lease, kv.prefiller, offer, slot, is_displaced
                )
                if task and not is_displaced:
                    self._work.note_left_running(task)
            elif lease:
                self._parts.leases.end(lease, Outcome.VOID)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        lease, kv = self.lease, self._kv
        if not (error and lease) or self._is_with_releaser:
            return
        if not kv:
            self._end_failed_prefill(lease, error)
        elif isinstance(error, Exception) and lease.is_offered and lease.is_kept:
            self._end_failed_offer(kv, error)

    async def _compute(self, lease: KvLease) -> HandoffFacts:
        """Run the prefill. Return the facts, with its reply."""
        parts, prefill = self._parts, self._prefill

        def on_client_left(leg: Leg) -> None:
            if parts.connector.kv_lease and parts.mode is not HandoffMode.GATED:
                self._is_with_releaser = True
                model = self._assignment.request.model
                if task := parts.releaser.see_prefill_through(
                    parts.connector, leg, facts, model, lease, reservation
                ):
                    self._work.note_left_running(task)

        with await prefill.reserve() as reservation:
            self._decode.check_rank()
            facts = await prefill.introduce(reservation, self._facts)
            patch = prefill.asking_for_ids(parts.connector.prefill_patch(facts), facts.prefiller)
            return facts.with_reply(await prefill.run(reservation, patch, lease, on_client_left))

    async def _compute_until_stored(self, lease: KvLease) -> HandoffFacts:
        parts, patience = self._parts, self._parts.signal_timeout
        with parts.telemetry.expect(
            self._facts.id, self._assignment.request.sequences.prompts
        ) as reports:
            facts = await self._compute(lease)
            if await parts.telemetry.is_overdue(reports, patience):
                parts.note_missed(
                    facts.prefiller.endpoint,
                    "no_report",
                    f"{facts.prefiller.endpoint.label} did not report its KV stored in "
                    f"{patience:g} s, so the decoder may prefill again; check that "
                    "its LMCACHE_REQUEST_TELEMETRY_ENDPOINT reaches our --telemetry-port",
                )
            elif reports.opened.is_set():
                parts.kv_flow.note_working(facts.prefiller.endpoint)
        return facts

    def _do_without(self, lease: KvLease, prefiller: Endpoint) -> Patch:
        """The prefiller has handed nothing over, so the decoder gets the plain request."""
        self.lease = None
        self._parts.leases.end(lease, Outcome.VOID)
        # The decoder gets no KV from this prefill, so its own figures are the true ones.
        self._assignment.usage.note_prefill(None)
        self._parts.note_missed(
            prefiller,
            "no_kv_params",
            f"{prefiller.label} returned no kv_transfer_params, so the "
            "decoder prefills again; check its --kv-transfer-config and our --connector",
        )
        return _plain_patch(self._facts)

    def _end_failed_prefill(self, lease: KvLease, error: BaseException) -> None:
        # A prefill that was refused or never sent holds no KV. Any other may have completed on the
        # engine, so its KV counts as stranded.
        was_not_run = isinstance(error, Failure) and (
            error.refusal or error.cause in (Cause.UNSENT, Cause.LOCAL)
        )
        outcome = Outcome.STRANDED if lease.may_be_kept and not was_not_run else Outcome.VOID
        why = for_log(error) if isinstance(error, ProxyError) else "its prefill could not be used"
        self._parts.leases.end(lease, outcome, why)

    def _end_failed_offer(self, kv: PrefilledKv, error: Exception) -> None:
        if isinstance(error, Failure) and error.cause is Cause.UNSENT:
            # A DP proxy has turned the request away before any rank saw it.
            self._parts.leases.take_back(kv.lease)
            self._spare.keep(kv)
            return
        if not _may_still_read(self._decode.rank.endpoint, error):
            self._parts.leases.rule_out_late_read(kv.lease)
        why = for_log(error) if isinstance(error, ProxyError) else "the proxy failed"
        self._parts.leases.end(kv.lease, Outcome.STRANDED, why)


def _plain_patch(facts: HandoffFacts) -> Patch:
    return facts.decoder.endpoint.family.requests.id_patch(facts.exchange.route, facts.id)


def _may_still_read(decoder: Endpoint, error: Exception) -> bool:
    """Say whether the decoder may have read the KV late, or may yet do so."""
    if not isinstance(error, ProxyError):
        return True
    # A frozen DP proxy loses its link, and forwards what it had been sent when it wakes.
    return error.status == 504 or (decoder.is_node and error.cause is Cause.DIED)
