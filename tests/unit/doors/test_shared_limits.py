"""A tenant's slots come back, however its requests end."""

import asyncio
from dataclasses import replace
from functools import partial

from pd_proxy.doors.quotas import Quotas
from pd_proxy.tenancy.rates import Rates
from pd_proxy.tenancy.shared_limits import SharedLimits
from registry import clock
from tests.support.doors import Network
from tests.unit.doors.test_rates import UNLIMITED


def limits_of(view, **settings):
    view.add(quotas := Quotas(view, lambda: None, has_siblings=False))
    view.add(rates := Rates(view, lambda: None))
    limits = SharedLimits(lambda: None, "t", rates, quotas.of("t"))
    limits.configure(replace(UNLIMITED, **settings), clock.now())
    return limits


async def test_a_client_leaves_as_its_request_begins_and_another_ends():
    network = Network(partial(limits_of, requests_per_minute=4))
    network.now = clock.now() - 1
    limits, _ = network.start().state, network.start()
    network.run(1)
    requests = [asyncio.create_task(limits.begin_together(0, 1)) for _ in "ab"]
    await asyncio.sleep(0)
    assert not limits.open_requests
    network.run(0.2)
    assert limits.open_requests == 2
    requests[1].cancel()
    (await requests[0]).end()
    await asyncio.wait(requests)
    assert limits.open_requests == 0
