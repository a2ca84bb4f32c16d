"""A small request of the front door's own, which goes the whole way on ranks of our choice."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from pd_proxy.admission.shares import Claim
from pd_proxy.discovery.questions import TIMEOUT, own_exchange
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.release import SpareKv
from pd_proxy.request.attempt import Attempt
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.retries import Retries
from proxy_core.api import COMPLETIONS
from proxy_core.api.route import ONE_SEQUENCE
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head
from proxy_core.relay.leg import Source
from proxy_core.vllm.sifting import Sift


class _NoStream:
    """The sink of a request that asks for no stream."""

    async def start(self, head: Head, source: Source) -> None:
        raise ProxyError(502, "an engine streamed a reply that was to come whole")

    def write(self, events: bytes) -> None:
        """It is never started, so it is never written to."""

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> None:
        return None


async def complete(
    deployment: Deployment, model: str, fields: Mapping[str, object], ranks: list[Rank]
) -> None:
    """Make a single attempt, which counts against no member if it fails. Raises ProxyError."""
    exchange = own_exchange(COMPLETIONS, model, fields)
    client = ClientStream(exchange, _NoStream(), False, True, False)
    retries = Retries(deployment, exchange, model, Claim(), pinned=ranks)
    spare = SpareKv(deployment.releaser)
    try:
        with deployment.state.open_requests.counting(exchange):
            async with asyncio.timeout(TIMEOUT):
                await Attempt(deployment, exchange, ONE_SEQUENCE, client, retries, spare).run()
    except TimeoutError:
        raise ProxyError(504, f"there was no reply in {TIMEOUT:g} s") from None
    finally:
        client.close()
        spare.release()


async def try_connector(deployment: Deployment, model: str) -> None:
    """See whether a hand-off goes as --connector says, before a request does without one.

    If the engines have another connector, their decoders may be unable to prefill.
    """
    state = deployment.state
    # The last in turn, so that round-robin goes on as it would have.
    decoder = next(reversed(deployment.decoders.pool.eligible_ranks(model)), None)
    if not (decoder and (prefiller := state.matching.partner_of(decoder, model))):
        return

    async def hand_off() -> None:
        with contextlib.suppress(ProxyError):
            await complete(deployment, model, COMPLETIONS.smallest_request, [prefiller, decoder])

    await state.abilities.find_out(decoder.endpoint, deployment.connector, hand_off)
