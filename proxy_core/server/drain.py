"""Letting a proxy's open requests finish."""

import asyncio
import logging
from collections.abc import Callable

from proxy_core.exchange.exchanges import Exchanges

log = logging.getLogger(__name__)

POLL = 0.1


async def finish_requests(
    exchanges: Exchanges, timeout: float, has_other_work: Callable[[], bool]
) -> None:
    """Wait until no request is open and `has_other_work` is false, or until the timeout."""
    log.info(
        "draining %d requests, for up to %g s; another signal stops us at once",
        exchanges.in_flight,
        timeout,
    )
    try:
        async with asyncio.timeout(timeout):
            # The first wait gives other proxies a moment to hear that we are draining.
            await asyncio.sleep(POLL)
            while exchanges.unanswered or has_other_work():
                await asyncio.sleep(POLL)
    except TimeoutError:
        log.warning("%d requests are still open after --drain-timeout", exchanges.unanswered)
