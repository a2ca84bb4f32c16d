"""Suspending a stream whose engine gives its token ids only at its end.

We check all that we can without them, and then have the engine abort the stream. The continuation
is worked out afterwards, when the stream can no longer be left running.
"""

import asyncio

from pd_proxy.request.suspension import TIME_TO_PREPARE, Cut, Suspension
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.resumption import Resumption
from proxy_core.api import ABORT_REQUEST
from proxy_core.errors import ProxyError
from proxy_core.observe.timeline import Decision
from proxy_core.tasks import spawn

_TIME_TO_ABORT = 10.0  # an engine does so between two steps


class AbortingSuspension(Suspension):
    """If the reply ends before the abort reaches it, the client gets it whole."""

    _resumption: Resumption  # from the first abort on

    async def until_ready(self) -> None:
        request = self._request
        await self._parts.spacing.before_planning()
        try:
            request.continue_with(await self._resumption.rewind())
        except CannotResume as why:
            request.timeline.note(Decision.NOT_RESUMED, str(why))
            raise ProxyError(502, f"the stream was suspended, and cannot go on: {why}") from None
        await super().until_ready()

    async def _cut(self, cut: Cut, resumption: Resumption) -> bool:
        endpoint, reserver = cut.rank.endpoint, self._parts.reserver
        # We do not know the stream's length yet.
        lengths = endpoint.max_model_len, endpoint.max_model_len
        after = cut.constraints._replace(is_suspended=True, lengths=lengths)
        is_aborted: asyncio.Future[bool] = asyncio.Future()

        def settle(outcome: bool) -> None:
            if not is_aborted.done():
                is_aborted.set_result(outcome)

        def on_aborted() -> None:
            self._note_cut(after, cut.why)
            settle(True)

        async def abort(leg_id: str) -> None:
            try:
                reply = await self._parts.questions.ask(cut.rank, ABORT_REQUEST, {}, leg_id)
            except ProxyError:
                return  # the engine may have had it all the same
            if reply.head.status != 200:
                cut.leg.expect_abort(None)
                settle(False)

        try:
            async with asyncio.timeout(TIME_TO_PREPARE):
                is_able = await reserver.abilities.takes_chat_ids(endpoint)
                is_safe = is_able and await resumption.may_abort()
            if not (is_safe and reserver.matching.can_carry_on(after) and self._is_due(cut)):
                return False
            self._resumption = resumption
            cut.leg.expect_abort(on_aborted)
            spawn(abort(self._client.leg_id))
            async with asyncio.timeout(_TIME_TO_ABORT):
                return await is_aborted
        except TimeoutError:
            return False
        except asyncio.CancelledError:
            # The cut ends the attempt, which cancels us, perhaps before we have heard of it.
            if is_aborted.cancel() or is_aborted.cancelled():
                raise
            return is_aborted.result()
