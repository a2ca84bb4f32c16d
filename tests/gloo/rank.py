"""A simulated rank in a process of its own, whose every step is a real all-reduce."""

import asyncio
import sys
from datetime import timedelta

import torch
from torch import distributed

from engine_sim.config import Config
from engine_sim.engine import Engine
from engine_sim.scheduler import Collective


class AllReduce(Collective):
    steps = 0

    async def step(self, context_tokens, prefill_time):
        self.steps += 1
        total = torch.tensor([self.steps])
        await asyncio.to_thread(distributed.all_reduce, total)
        if total.item() != self.steps * distributed.get_world_size():
            sys.exit(f"step {self.steps} has met another: the sum is {total.item()}")
        await asyncio.sleep(self.step_time)


async def serve(store, number, size, port, dp_proxy, notify):
    # An original rank registers before it meets its peers.
    config = Config("decode", port=int(port), dp_proxy=dp_proxy, notify=notify)
    engine = Engine(config, AllReduce(int(size), step_time=0.005))
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(minutes=5), world_size=int(size), rank=int(number)
    )
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
