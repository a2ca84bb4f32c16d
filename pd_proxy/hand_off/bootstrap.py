"""Asking prefillers' bootstrap servers who their ranks are, once in each life of a prefiller."""

import asyncio
from weakref import WeakKeyDictionary

from proxy_core.errors import Cause, ProxyError, describe
from proxy_core.members.engine import Engine, Life
from proxy_core.members.prober import Prober
from registry.address import Address


class Bootstraps:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._queries: WeakKeyDictionary[Life, asyncio.Task[bytes | str]] = WeakKeyDictionary()

    async def query(self, prefiller: Engine, address: Address) -> bytes:
        life = prefiller.life
        if life not in self._queries:
            self._queries[life] = asyncio.create_task(self._ask(address))
        # Other requests wait for the same answer, so one client's leaving must not cancel it.
        answer = await asyncio.shield(self._queries[life])
        if isinstance(answer, str):
            self._queries.pop(life, None)
            raise ProxyError(
                502,
                f"cannot query the bootstrap server of {prefiller.label} at {address}: {answer}; "
                "if it is elsewhere, add ,kv=HOST:PORT to the prefiller's address",
                cause=Cause.UNSENT,
            )
        return answer

    def forget(self, prefiller: Engine) -> None:
        """A hand-off failed. The prefiller may have restarted between two probes."""
        self._queries.pop(prefiller.life, None)

    async def _ask(self, address: Address) -> bytes | str:
        """The answer, or why there is none."""
        try:
            answer = await self._prober.asker.get(address, "/query")
        except OSError as error:
            return describe(error)
        return answer.body if answer.status == 200 else f"it answered {answer.status}"
