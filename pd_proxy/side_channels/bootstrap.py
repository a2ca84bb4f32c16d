"""Asking prefillers' bootstrap servers who their ranks are, once in each epoch of a prefiller."""

import asyncio
from weakref import WeakKeyDictionary

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError, describe
from registry.address import Address


class Bootstraps:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._queries: WeakKeyDictionary[Epoch, asyncio.Task[bytes | str]] = WeakKeyDictionary()

    async def query(self, prefiller: Endpoint, address: Address) -> bytes:
        epoch = prefiller.lifecycle.epoch
        if epoch not in self._queries:
            self._queries[epoch] = asyncio.create_task(self._ask(address))
        # Other requests wait for the same answer, so one client's leaving must not cancel it.
        answer = await asyncio.shield(self._queries[epoch])
        if isinstance(answer, str):
            self._queries.pop(epoch, None)
            raise ProxyError(
                502,
                f"cannot query the bootstrap server of {prefiller.label} at {address}: {answer}; "
                "if it is elsewhere, add ,kv=HOST:PORT to the prefiller's address",
                cause=Cause.UNSENT,
            )
        return answer

    def forget(self, prefiller: Endpoint) -> None:
        """A hand-off failed. The prefiller may have restarted between two probes."""
        self._queries.pop(prefiller.lifecycle.epoch, None)

    async def _ask(self, address: Address) -> bytes | str:
        """Return the answer as bytes, or why there is none as a string."""
        try:
            answer = await self._prober.asker.get(address, "/query")
        except OSError as error:
            return describe(error)
        return answer.body if answer.status == 200 else f"it answered {answer.status}"
