"""An engine that costs next to nothing, so that the proxy is what gets measured.

It writes one token for each step, and the tag that ends a prompt says what to write. To keep the
runs short, a prefill takes no time, and a reply that is not streamed takes one step. One process
acts as both families, so that their tokens come in the same bursts.
"""

import argparse
import asyncio
import time

import uvloop

from benchmarks.relay.connection import running
from benchmarks.relay.sglang_engine import DecoderConnection, PrefillerConnection
from benchmarks.relay.vllm_engine import VllmConnection
from proxy_core.server.process import raise_open_file_limit


async def _serve(arguments: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    for kind, ports in (
        (VllmConnection, arguments.vllm),
        (PrefillerConnection, arguments.sglang_prefill),
        (DecoderConnection, arguments.sglang_decode),
    ):
        for port in ports:
            await loop.create_server(kind, "127.0.0.1", port, backlog=8192)
    due = time.monotonic()
    while True:
        due = max(due + arguments.step_time, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        for connection in list(running):
            connection.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step_time", type=float)
    for name in ("vllm", "--sglang-prefill", "--sglang-decode"):
        parser.add_argument(name, nargs="*", type=int, default=[], metavar="PORT")
    raise_open_file_limit()
    uvloop.run(_serve(parser.parse_args()))


if __name__ == "__main__":
    main()
