"""What an unusually shaped body costs a real proxy, compared with plain text of the same size.

Each shape is sent to a new proxy process with a memory cap, while another request streams. The
"stall" is the most CPU time that the proxy spent between two tokens of that stream. We use CPU
time because a busy machine distorts wall-clock time. This needs Linux.
"""

import argparse
import asyncio
import io
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop
from aiohttp import web

from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, Service, free_port
from proxy_core.api import CHAT, COMPLETIONS
from proxy_core.http.fields import MOST_ITEMS

_MIB = 2**20
_TOKEN_GAP = 0.002
_TOKEN = b'data: {"choices":[{"index":0,"text":"a"}]}\n\n'
_REPLY = {
    "choices": [{"index": 0, "text": "a"}],
    "usage": {"prompt_tokens": 1},
    "kv_transfer_params": {"do_remote_prefill": True},
}


@dataclass(frozen=True)
class Shape:
    """A way to build a body of a given size, and the route and connector to send it through."""

    make: Callable[[int], bytes]
    path: str = COMPLETIONS.path
    connector: str = "nixl"


@dataclass(frozen=True)
class Cost:
    """What one shape cost the proxy. Times are in seconds, and memory is the rise in bytes."""

    status: int
    stall: float
    cpu: float
    memory: int


def _repeated(start: bytes, unit: bytes, end: bytes) -> Callable[[int], bytes]:
    return lambda size: start + unit * (size // len(unit)) + end


def _keys(start: bytes, end: bytes) -> Callable[[int], bytes]:
    return lambda size: start + b",".join(b'"%07d":0' % key for key in range(size // 12)) + end


def _fields(size: int) -> bytes:
    value = b"a" * (size // 250)
    return b'{%b,"n":32}' % b",".join(b'"%d":"%b"' % (key, value) for key in range(250))


def _tiny_values(size: int) -> bytes:
    values = b"1," * min(MOST_ITEMS - 8, size // 2)
    return b'{"prompt":[%b1],"suffix":"%b"}' % (values, b"a" * (size - len(values)))


def _encoded(encoding: str, bytes_each: int) -> Callable[[int], bytes]:
    return lambda size: ('{"prompt":"😀%s"}' % ("語" * (size // bytes_each))).encode(encoding)


_IMAGE = b'{"messages":[{"content":[{"image_url":{"url":"data:image/png;base64,'
SHAPES = {
    "text": Shape(_repeated(b'{"prompt":"', b"Some words, and a line.\\n", b'"}')),
    "top-level keys": Shape(_keys(b"{", b"}")),
    "one key, repeated": Shape(_repeated(b"{", b'"a":0,', b'"a":0}')),
    "keys in vllm_xargs": Shape(_keys(b'{"vllm_xargs":{', b"}}")),
    "nested keys": Shape(_keys(b'{"logit_bias":{', b"}}")),
    "a huge key": Shape(_repeated('{"😀'.encode(), b"a", b'":0}')),
    "a huge model": Shape(_repeated('{"model":"😀'.encode(), b"a", b'"}')),
    "a huge stop": Shape(_repeated(b'{"stop":["', b"a", b'"]}')),
    "a huge n": Shape(_repeated(b'{"n":', b"1", b"}"), connector="ascend-simple"),
    "a list of prompts": Shape(_repeated(b'{"prompt":[', b'"a",', b'"a"]}')),
    "token ids": Shape(_repeated(b'{"prompt":[', b"12345,", b"1]}")),
    "one-digit token ids": Shape(_repeated(b'{"prompt":[', b"1,", b"1]}")),
    "tiny values, just under": Shape(_tiny_values),
    "white space": Shape(_repeated(b'{"prompt":[', b" ", b"1]}")),
    "escapes": Shape(_repeated(b'{"prompt":"', b"\\ud83d\\ude00", b'"}')),
    "escapes, then an error": Shape(_repeated(b'{"prompt":"', b"\\ud83d\\ude00", b'\\ud83d"}')),
    "UTF-16": Shape(_encoded("utf-16", 3)),  # two thirds of the size, to stay under its limit
    "a byte-order mark": Shape(_encoded("utf-8-sig", 3)),
    "an image": Shape(_repeated(_IMAGE, b"AAAA", b'"}}]}]}'), CHAT.path),
    "tiny images": Shape(
        _repeated(_IMAGE + b'"}}', b',{"source":{"data":""}}', b"]}]}"), CHAT.path
    ),
    "empty messages": Shape(_repeated(_IMAGE + b'"}}]}', b",{}", b"]}"), CHAT.path),
    "n=32, split": Shape(_repeated(b'{"n":32,"prompt":"', b"a", b'"}'), connector="ascend-simple"),
    "n=32, 250 fields": Shape(_fields, connector="ascend-simple"),
    "a steering field": Shape(_repeated(b'{"kv_transfer_params":{},"prompt":"', b"a", b'"}')),
}


async def _engine(request: web.Request) -> web.StreamResponse:
    if request.method == "GET":
        return web.json_response({"data": []})
    start = await request.content.readany()
    while await request.content.readany():
        pass
    if b'"stream":true' not in start:
        return web.json_response(_REPLY)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    while True:
        await response.write(_TOKEN)
        await asyncio.sleep(_TOKEN_GAP)


async def _measure(proxy: str, engines: list[str], shape: Shape, size: int, runs: int) -> Cost:
    body = shape.make(size)
    flags = ("--max-buffered-size", 2 * size, "--max-body-size", 2 * size, "--drain-timeout", 0.1)
    async with LocalCluster() as cluster:
        if proxy == "pd":
            roles = ("--prefill", engines[0], "--decode", engines[1])
            service = cluster.pd_proxy(*roles, "--connector", shape.connector, *flags)
        else:
            service = cluster.dp_proxy(None, "--rank", engines[1], "--idle-mode", "off", *flags)
        await cluster.wait_until(service)
        process = psutil.Process(service.process.pid)
        before = process.memory_info()
        cap = before.vms + 8 * size + 64 * _MIB
        resource.prlimit(process.pid, resource.RLIMIT_AS, (cap, cap))
        started = _cpu(service)
        results = [
            await _send_beside_stream(cluster, service, shape.path, body) for _ in range(runs)
        ]
        # Take the smallest stall, because other work on this machine can only add to it.
        stall = min(stall for _, stall in results)
        cpu, memory = (_cpu(service) - started) / runs, _peak(process) - before.rss
        return Cost(max(status for status, _ in results), stall, cpu, memory)


async def _send_beside_stream(
    cluster: LocalCluster, service: Service, path: str, body: bytes
) -> tuple[int, float]:
    async def send() -> int:
        async with cluster.http.post(service.url + path, data=io.BytesIO(body)) as response:
            await response.read()
            return response.status

    other = b'{"prompt":"hi","stream":true}'
    async with cluster.http.post(service.url + COMPLETIONS.path, data=other) as stream:
        sending, stall = asyncio.create_task(send()), 0.0
        while not sending.done():
            waited_from = _cpu(service)
            if not await stream.content.readany():
                raise SystemExit("the other stream was cut")
            stall = max(stall, _cpu(service) - waited_from)
        return sending.result(), stall


def _cpu(service: Service) -> float:
    # This is the clock that clock_getcpuclockid gives for that process.
    return time.clock_gettime(~service.process.pid << 3 | 2)


def _peak(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


async def compare(proxy: str, names: list[str], size: int, runs: int) -> None:
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", _engine)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    ports = [free_port(), free_port()]
    for port in ports:
        await web.TCPSite(runner, LOOPBACK, port).start()
    engines = [f"{LOOPBACK}:{port}" for port in ports]
    print(f"{proxy}-proxy, bodies of {size // _MIB} MiB; in brackets, the ratio to text")
    print(f"{'shape':24}{'status':>6}{'stall, ms':>16}{'CPU, ms':>16}{'peak, MiB':>16}")
    text = None
    for name in ["text", *names]:
        cost = await _measure(proxy, engines, SHAPES[name], size, runs)
        text = text or cost
        cells = (
            f"{1000 * cost.stall:.0f} ({cost.stall / text.stall:.1f})",
            f"{1000 * cost.cpu:.0f} ({cost.cpu / text.cpu:.1f})",
            f"{cost.memory / _MIB:.0f} ({cost.memory / text.memory:.1f})",
        )
        print(f"{name:24}{cost.status:6}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
    await runner.cleanup()


def main() -> None:
    odd = list(SHAPES)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proxy", choices=("pd", "dp"), default="pd")
    parser.add_argument("--mib", type=int, default=20, help="the size of each body")
    parser.add_argument("--runs", type=int, default=3, help="of each shape")
    parser.add_argument("--shape", action="append", choices=odd, help="repeatable; default: all")
    options = parser.parse_args()
    uvloop.run(compare(options.proxy, options.shape or odd, options.mib * _MIB, options.runs))


if __name__ == "__main__":
    main()
