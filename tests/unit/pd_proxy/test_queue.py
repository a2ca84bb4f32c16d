import asyncio

from pd_proxy.admission.claim import Claim
from pd_proxy.admission.queue import Queue, QueueRules
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.simple import RoundRobin
from proxy_core.vllm.family import VLLM


async def test_a_place_given_to_a_client_that_just_left_is_passed_on():
    pool = Pool("prefill", RoundRobin(), slots=1, family=VLLM)
    pool.add(EndpointSpec.parse("a:1"), named=True).lifecycle.probe_passed()
    queue = Queue(pool, Matching(pool, pool))
    queue.configure(QueueRules(size=2, timeout=10))
    first = await queue.reserve(Constraints(""), Demand(), Claim(since=0))
    leaving, staying = (
        asyncio.create_task(queue.reserve(Constraints(""), Demand(), Claim(since=0)))
        for _ in range(2)
    )
    await asyncio.sleep(0)
    first.release()
    leaving.cancel()
    (await staying).release()
    assert (first.rank.stats.in_flight, len(queue)) == (0, 0)
