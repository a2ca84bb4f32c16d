"""Getting a prompt's KV to its decoder, with one leg after the other.

overlap.py has the hand-offs whose legs run at the same time.
"""

import asyncio
from typing import Self

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.lease import KvLease, Outcome
from pd_proxy.kv.release import PrefilledKv, SpareKv
from pd_proxy.legs.failure import Failure
from pd_proxy.request.decode import Decode
from pd_proxy.request.prefill import Prefill
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import Cause, ProxyError, for_log
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.relay.stream import Stream, first_output


class Handoff:
    """The part of an attempt that depends on the connector's mode.

    `Attempt.run` calls the methods in the order in which they stand here. However the `with` block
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

    async def settle(self) -> None:
        """Finish what is left of the prefill, now that the output has been accepted."""

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        pass


class LocalPrefill(Handoff):
    """No hand-off at all: the decoder computes the prompt."""

    def __init__(self, facts: HandoffFacts, decode: Decode) -> None:
        self._facts, self._decode = facts, decode

    async def prefill(self) -> Patch:
        return self._facts.exchange.route.id_patch(self._facts.id)

    async def first_output(self) -> Reply | Stream:
        self._decode.expect_output()
        return await first_output(self._decode.offer.leg)


class SequentialHandoff(Handoff):
    """Prefill, then decode. KV that reaches no decoder is kept for the next attempt."""

    def __init__(
        self,
        deployment: Deployment,
        facts: HandoffFacts,
        prefill: Prefill,
        decode: Decode,
        spare: SpareKv,
        prompts: int,
    ) -> None:
        self._deployment, self._leases = deployment, deployment.leases
        self._facts, self._prefill, self._decode = facts, prefill, decode
        self._spare = spare
        self._prompts = prompts
        self._held: PrefilledKv | None = None
        self._is_with_releaser = False

    async def prefill(self) -> Patch:
        if held := self._spare.held:
            self._prefill.adopt(held.prefiller, held.usage, held.reply)
            self._held, self.lease = held, held.lease
            return held.patch

        self.lease = lease = self._leases.begin(self._deployment.lease_rules)
        if self._deployment.mode is HandoffMode.GATED:
            facts = await self._compute_until_stored(lease)
        else:
            facts = await self._compute(lease)
        connector = self._deployment.connector
        patch = connector.decode_patch(facts)
        if patch is None:
            return self._do_without(lease, facts.prefiller.endpoint)
        if reported := connector.reported_lease(facts):
            self._leases.note_reported(lease, *reported)
        model, usage = self._prefill.model, self._prefill.reported_usage
        ranks = facts.prefiller, facts.decoder
        self._held = PrefilledKv(
            connector, facts.exchange, model, *ranks, patch, lease, usage, self._prefill.reply
        )
        self._spare.keep(self._held)
        if self._deployment.mode is not HandoffMode.GATED:
            self._deployment.state.kv_flow.note_working(facts.prefiller.endpoint)
        return self._prefill.with_ids(patch)

    async def first_output(self) -> Reply | Stream:
        lease, offer = self.lease, self._decode.offer
        self._spare.give_to_decoder()
        self._decode.expect_output()
        try:
            return await first_output(offer.leg)
        except asyncio.CancelledError:
            if self._held and self._held.lease.is_kept and self._deployment.connector.kv_lease:
                self._deployment.releaser.let_decoder_read(
                    self._held.lease, self._held.prefiller, offer
                )
            elif lease:
                self._leases.end(lease, Outcome.VOID)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        lease, held = self.lease, self._held
        if not (error and lease) or self._is_with_releaser:
            return
        if not held:
            self._end_failed_prefill(lease, error)
        elif isinstance(error, Exception) and lease.is_offered and lease.is_kept:
            self._end_failed_offer(held, error)

    async def _compute(self, lease: KvLease) -> HandoffFacts:
        """Run the prefill. Return the facts, with its reply."""
        deployment, prefill = self._deployment, self._prefill

        def on_client_left(leg: Leg) -> None:
            if deployment.connector.kv_lease and deployment.mode is not HandoffMode.GATED:
                self._is_with_releaser = True
                releaser, connector = deployment.releaser, deployment.connector
                releaser.see_prefill_through(connector, leg, facts, prefill.model, lease)

        with await prefill.reserve() as reservation:
            self._decode.check_rank()
            facts = await prefill.introduce(reservation, self._facts)
            patch = prefill.asking_for_ids(
                deployment.connector.prefill_patch(facts), facts.prefiller
            )
            return facts.with_reply(await prefill.run(reservation, patch, lease, on_client_left))

    async def _compute_until_stored(self, lease: KvLease) -> HandoffFacts:
        deployment, patience = self._deployment, self._deployment.deadlines.signal
        with deployment.state.shared.telemetry.expect(self._facts.id, self._prompts) as gate:
            facts = await self._compute(lease)
            try:
                await asyncio.wait_for(gate.opened.wait(), patience)
            except TimeoutError:
                deployment.state.note_missed_handoff(
                    facts.prefiller.endpoint,
                    "no_report",
                    f"{facts.prefiller.endpoint.label} did not report its KV stored in "
                    f"{patience:g} s, so the decoder may prefill again; check that "
                    "its LMCACHE_REQUEST_TELEMETRY_ENDPOINT reaches our --telemetry-port",
                )
            else:
                deployment.state.kv_flow.note_working(facts.prefiller.endpoint)
        return facts

    def _do_without(self, lease: KvLease, prefiller: Endpoint) -> Patch:
        """The prefiller has handed nothing over, so the decoder gets the plain request."""
        self.lease = None
        self._leases.end(lease, Outcome.VOID)
        self._prefill.disown()
        self._deployment.state.note_missed_handoff(
            prefiller,
            "no_kv_params",
            f"{prefiller.label} returned no kv_transfer_params, so the "
            "decoder prefills again; check its --kv-transfer-config and our --connector",
        )
        return self._facts.exchange.route.id_patch(self._facts.id)

    def _end_failed_prefill(self, lease: KvLease, error: BaseException) -> None:
        # A prefill that was refused or never sent holds no KV. Any other may have completed on the
        # engine, so its KV counts as stranded.
        was_not_run = isinstance(error, Failure) and (
            error.refusal or error.cause in (Cause.UNSENT, Cause.LOCAL)
        )
        outcome = Outcome.STRANDED if lease.may_be_kept and not was_not_run else Outcome.VOID
        why = for_log(error) if isinstance(error, ProxyError) else "its prefill could not be used"
        self._leases.end(lease, outcome, why)

    def _end_failed_offer(self, held: PrefilledKv, error: Exception) -> None:
        if isinstance(error, Failure) and error.cause is Cause.UNSENT:
            # A DP proxy has turned the request away before any rank saw it.
            self._leases.take_back(held.lease)
            self._spare.keep(held)
            return
        if not _may_still_read(self._decode.rank.endpoint, error):
            self._leases.rule_out_late_read(held.lease)
        why = for_log(error) if isinstance(error, ProxyError) else "the proxy failed"
        self._leases.end(held.lease, Outcome.STRANDED, why)


def _may_still_read(decoder: Endpoint, error: Exception) -> bool:
    """Say whether the decoder may have read the KV late, or may yet do so."""
    if not isinstance(error, ProxyError):
        return True
    # A frozen DP proxy loses its link, and forwards what it had been sent when it wakes.
    return error.status == 504 or (decoder.is_node and error.cause is Cause.DIED)
