"""Batch work gives way on a real NIXL pair, to front doors that have only just started.

With two doors, all the batch work is at one, and the chat comes to the other.
"""

import asyncio
import json
import time

import pytest

from tests.support.replies import without_comments
from tests.support.rig import COMPLETIONS, Client
from tests.support.waiting import until
from tests.system.tenants.parts import CHAT_AND_BATCH, key
from tests.vllm.doors import cluster_for, with_one_and_two_doors
from tests.vllm.engines import metric
from tests.vllm.test_pause import LEASE, PATIENCE, SEATS, ask, pair, recital  # noqa: F401

pytestmark = pytest.mark.asyncio(loop_scope="session")

TOKENS = 150
KINDS = {
    "streamed": {"stream": True},
    "not streamed": {},
    "samples": {"stream": True, "n": 3, "temperature": 1, "top_k": 1},
}


@with_one_and_two_doors
@pytest.mark.parametrize("kind", KINDS)
async def test_a_chat_passes_batch_work_that_fills_the_decoder(pair, kind, door_count, tmp_path):  # noqa: F811
    names = ["otter", "maple", "violin", "copper", "lantern", "tiger"]
    fields = KINDS[kind] | {"ignore_eos": True}
    bodies = [ask(recital(name), TOKENS) | fields for name in names[:: fields.get("n", 1)]]
    (config := tmp_path / "lockstep.yaml").write_text(
        json.dumps(CHAT_AND_BATCH | {"admin-key": "operator"})
    )
    members = "--prefill", pair.prefiller.address, "--decode", pair.decoder.address
    flags = *members, "--kv-lease", LEASE, "--config", config, "--preempt"
    async with cluster_for(door_count) as (cluster, sharing):
        doors = [cluster.pd_proxy(*flags, *sharing) for _ in range(door_count)]
        await asyncio.gather(*map(cluster.wait_until, doors))
        door, door_of_batch = (Client(cluster.http, doors[index].port) for index in (0, -1))
        batch = [door_of_batch.posting(body, COMPLETIONS, key("batch")) for body in bodies]

        async def is_overfull():
            await asyncio.sleep(0.1)
            running = await metric([pair.decoder], "num_requests_running")
            return running == SEATS and await metric([pair.decoder], "num_requests_waiting") > 1

        await until(is_overfull, PATIENCE)
        made, started = await metric([pair.decoder], "generation_tokens_total"), time.monotonic()
        chat = await door.post(ask(recital("walrus"), 4, stream=True), COMPLETIONS, key("chat"))
        print(f"{kind}: the chat's whole reply took {time.monotonic() - started:.1f} s")
        assert "walrus" in chat.texts[0]
        # Without pre-emption, two waves of batch work would have ended before it began.
        made = await metric([pair.decoder], "generation_tokens_total") - made
        assert made < SEATS * TOKENS
        answers = await asyncio.gather(*batch)
        # An aborted request that is not streamed notifies its prefiller a second time.
        recovery = (await door.ask("GET", "/status", headers=key("operator"))).json["recovery"]
        assert not (recovery["retries"] + recovery["kv_expired"] + recovery["kv_stranded"])
    for body, answer in zip(bodies, answers, strict=True):
        alone = await pair.decoder.post(body | {"stream": False, "n": 1})
        seen = without_comments(answer) if body["stream"] else answer
        assert seen.texts == alone.texts * body.get("n", 1)
