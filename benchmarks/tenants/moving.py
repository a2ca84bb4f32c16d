"""What it costs the front door to cut and continue many long streams, through real processes."""

import asyncio
import json
import random
import re
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.relay.report import print_table
from engine_sim import language
from lockstep_cli.local_cluster import LocalCluster, Service, free_port
from proxy_core.status import PdStatus

_STREAMS, _TOKENS = 200, 100_000
_BEGUN_AT_ONCE = 8  # so that the simulators still answer their probes
_ONE_CHECKED_IN = 20
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_PREFILLER = ("--ranks", 0, "--prefill-port")
_SLOW_STEP, _FAST_STEP = 0.5, 0.01
_DECODER = ("--prefillers", 0, "--ranks", 1, "--step-time", _SLOW_STEP, "--rank-port")
# The other stream has an engine process to itself, so that the simulators' stalls do not count.
_OTHER = ("--connector", "none", "--model", "other", *_DECODER[:5], _FAST_STEP, "--rank-port")
_TENANTS = {name: {"keys": name, "priority": name} for name in ("high", "low")}


@dataclass
class _Gaps:
    """The longest time between two signs of life."""

    longest: float = 0
    _last: float = 0

    def note(self) -> None:
        now = time.perf_counter()
        self.longest, self._last = max(self.longest, now - (self._last or now)), now


@dataclass
class _Stream:
    """What one long stream has shown."""

    text: str = ""
    has_grown: asyncio.Event = field(default_factory=asyncio.Event)


class _Bench:
    """A front door with a prefiller, an old decoder and a new one, and another model."""

    def __init__(self, cluster: LocalCluster) -> None:
        self.cluster = cluster
        prefiller, self.old, self.new, other = map(
            self._simulator, (_PREFILLER, _DECODER, _DECODER, _OTHER)
        )
        config = {
            "prefill": [prefiller.address],
            "decode": [self.old.address],
            "deployments": {"other": {"connector": "none", "decode": [other.address]}},
            "tenants": _TENANTS,
            "preempt": True,
            "max-per-rank": _STREAMS,
        }
        (path := cluster.directory / "lockstep.yaml").write_text(json.dumps(config))
        self.door = cluster.pd_proxy("--config", path)

    def _simulator(self, flags: tuple[object, ...]) -> Service:
        command = (sys.executable, "-m", "lockstep_cli", "sim", "--stock", *flags)
        return self.cluster.start("simulator", (*command, port := free_port()), port)

    def post(self, path: str, key: str, body: object) -> Any:
        headers, timeout = {"authorization": f"Bearer {key}"}, aiohttp.ClientTimeout()
        return self.cluster.http.post(
            self.door.url + path, json=body, headers=headers, timeout=timeout, raise_for_status=True
        )

    async def until_all_are_up(self) -> None:
        await self.cluster.wait_for_members(
            self.door, lambda members: {one.state for one in members} == {"up"}
        )

    async def change(self, verb: str, member: Service, **more: object) -> bool:
        """Return whether a drained member is empty."""
        body = {"type": "decode", "instances": member.address, "deployment": "default"} | more
        async with self.post(f"/instances/{verb}", self.cluster.admin_key(), body) as response:
            return bool((await response.json()).get("empty"))

    async def read(self, stream: _Stream, tenant: str, path: str, prompt: str) -> None:
        body: dict[str, object] = {"model": "simulated", "max_tokens": 20_000, "stream": True}
        messages = [{"role": "user", "content": prompt}]
        body |= {"messages": messages} if path == _CHAT else {"prompt": prompt}
        async with self.post(path, tenant, body) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    if not (choices := json.loads(line[5:]).get("choices")):
                        raise RuntimeError(f"a stream has failed: {line!r}")
                    stream.text += choices[0].get("text") or _content_of(choices[0])
                    stream.has_grown.set()

    async def watch_a_stream(self, gaps: _Gaps) -> None:
        body = {"model": "other", "prompt": "hello", "max_tokens": 100_000, "stream": True}
        async with self.post(_COMPLETIONS, "high", body) as response:
            async for _ in response.content.iter_any():
                gaps.note()
        raise RuntimeError("the other stream has ended")

    async def watch_live(self, gaps: _Gaps) -> None:
        while True:
            async with self.cluster.http.get(f"{self.door.url}/live", raise_for_status=True):
                gaps.note()
            await asyncio.sleep(_FAST_STEP)

    def memory(self, name: str) -> float:
        """In MiB. Reading it starts the peak anew."""
        process = Path(f"/proc/{self.door.process.pid}")
        [kib] = re.findall(rf"{name}:\s+(\d+)", (process / "status").read_text())
        (process / "clear_refs").write_text("5")
        return int(kib) / 1024


def _content_of(choice: dict[str, Any]) -> str:
    return choice.get("delta", {}).get("content") or ""


async def _move(bench: _Bench) -> None:
    await bench.change("add", bench.new)
    await bench.until_all_are_up()
    while not await bench.change("drain", bench.old, move=True):
        await asyncio.sleep(_SLOW_STEP)


async def _kill(bench: _Bench) -> None:
    await bench.change("add", bench.new)
    await bench.until_all_are_up()
    bench.cluster.services.remove(bench.old)
    bench.old.process.kill()
    await asyncio.to_thread(bench.old.process.wait)


async def _preempt(bench: _Bench) -> None:
    """Chats take every slot, and then all leave together."""
    chats = [_Stream() for _ in range(_STREAMS)]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(bench.read(one, "high", _CHAT, "hello")) for one in chats]
        await asyncio.gather(*(one.has_grown.wait() for one in chats))
        for task in tasks:
            task.cancel()


async def _measure(path: str, cut: Callable[[_Bench], Awaitable[None]]) -> list[str]:
    draw = random.Random(0)
    text = " ".join(f"w{draw.randrange(1000)}" for _ in range(_TOKENS))
    streams, of_stream, of_live = [_Stream() for _ in range(_STREAMS)], _Gaps(), _Gaps()
    async with LocalCluster() as cluster, asyncio.TaskGroup() as group:
        bench, tasks = _Bench(cluster), []
        await bench.until_all_are_up()
        for number, stream in enumerate(streams):
            tasks.append(group.create_task(bench.read(stream, "low", path, f"{number} {text}")))
            await streams[max(0, number - _BEGUN_AT_ONCE)].has_grown.wait()
        await asyncio.gather(*(one.has_grown.wait() for one in streams))

        tasks += map(
            group.create_task, [bench.watch_a_stream(of_stream), bench.watch_live(of_live)]
        )
        before, started = bench.memory("VmRSS"), time.perf_counter()
        await cut(bench)
        await asyncio.sleep(_SLOW_STEP)  # for the old legs' last tokens
        for stream in streams:
            stream.has_grown.clear()
        await asyncio.gather(*(one.has_grown.wait() for one in streams))
        peak, seconds = bench.memory("VmHWM"), time.perf_counter() - started
        recovery = (await cluster.status(bench.door, PdStatus)).recovery
        for task in tasks:
            task.cancel()
        for service in cluster.services:
            service.process.kill()
    for number in range(0, _STREAMS, _ONE_CHECKED_IN):
        _check(streams[number].text, path, f"{number} {text}")
    return [
        f"{recovery.suspensions + recovery.resumes}",
        f"{1000 * of_stream.longest:.0f} / {1000 * of_live.longest:.0f}",
        f"{before:.0f} / {peak:.0f}",
        f"{peak / before:.2f}",
        f"{seconds:.0f}",
    ]


def _check(shown: str, path: str, prompt: str) -> None:
    ids = language.tokenize(f"<user> {prompt}\n<assistant>" if path == _CHAT else prompt)
    if not language.detokenize(language.continuation(ids, len(shown))).startswith(shown):
        raise RuntimeError(f"a wrong reply: {shown[-200:]!r}")


_CASES = {
    "`drain --move`, completions": (_COMPLETIONS, _move),
    "`drain --move`, chats": (_CHAT, _move),
    "A killed decoder, completions": (_COMPLETIONS, _kill),
    "A killed decoder, chats": (_CHAT, _kill),
    "Pre-emption, chats": (_CHAT, _preempt),
}


async def report() -> None:
    print_table(
        f"{_STREAMS} streams with prompts of {_TOKENS:,} tokens",
        [
            "Case",
            "Streams cut",
            "Longest gap of another stream / of `/live` (ms)",
            "Memory before / at its peak (MiB)",
            "Ratio",
            "Seconds",
        ],
        [[name, *await _measure(*case)] for name, case in _CASES.items()],
    )
