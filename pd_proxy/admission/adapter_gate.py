"""Keeping one deployment's requests from an adapter that is changing. adapters.py has the rules."""

import asyncio
import contextlib

from pd_proxy.admission.adapters import Adapter, Stage
from proxy_core.endpoints.adapters import LOAD
from proxy_core.errors import SHUTTING_DOWN, ProxyError


class AdapterGate:
    def __init__(self) -> None:
        self.by_name: dict[str, Adapter] = {}
        self._news = asyncio.Event()
        self._is_shut_down = False

    def follow(self, by_name: dict[str, Adapter]) -> None:
        if by_name != self.by_name:
            self.by_name = by_name
            self._wake()

    def shut_down(self) -> None:
        self._is_shut_down = True
        self._wake()

    def version(self, model: str) -> str | None:
        """Return "" if no operator has changed the model, and None if the engines may differ."""
        if not (adapter := self.by_name.get(model)):
            return ""
        return adapter.version if adapter.stage is Stage.AGREED else None

    async def until_agreed(self, model: str) -> None:
        """Raises a 503 if the engines do not come to agree."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LOAD.timeout):
                while (adapter := self.by_name.get(model)) and adapter.stage is Stage.CHANGING:
                    if self._is_shut_down:
                        raise ProxyError(503, SHUTTING_DOWN)
                    await self._news.wait()
        if self.version(model) is None:
            why = f"the latest change of the adapter `{model[:200]}` has not reached every engine"
            raise ProxyError(503, f"{why}; an operator must load or unload it again")

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
