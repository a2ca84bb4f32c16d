"""The life of a proxy process: logging, limits, signals and the exit status."""

import asyncio
import contextlib
import logging
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager

import uvloop

from proxy_core.errors import StartupError, describe
from proxy_core.observe.logs import start_logging
from proxy_core.server import memory
from proxy_core.tasks import spawn
from registry.address import Address

log = logging.getLogger(__name__)

# A service that has work to finish yields a Drain, which is awaited before the service stops.
Drain = Callable[[], Coroutine[None, None, None]]
Service = AbstractAsyncContextManager[Drain | None]


def run(program: str, log_level: str, log_format: str, service: Service) -> int:
    """Keep the service open until a signal comes, and return the exit status."""
    start_logging(program, log_level, log_format)
    return run_to_end(program, until_signalled(service))


def run_to_end(program: str, main: Coroutine[None, None, None]) -> int:
    """Return the exit status."""
    # By default a SIGHUP would end the process, and its streams with it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise_open_file_limit()
    memory.calm_garbage_collector()
    memory.keep_freed_memory()
    try:
        uvloop.run(_collecting_garbage(main))
    except StartupError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0
    except Exception:
        log.critical("stopping after an internal failure", exc_info=True)
        return 1
    return 0


async def _collecting_garbage(main: Coroutine[None, None, None]) -> None:
    spawn(memory.collect_old_garbage())
    await main


async def until_signalled(service: Service) -> None:
    """Run the service until a signal comes, then drain it. A second signal ends the drain."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    on_stop_signal(lambda: signals.put_nowait(None))
    async with service as drain:
        await signals.get()
        if drain:
            async with asyncio.TaskGroup() as group:
                either = [group.create_task(signals.get()), group.create_task(drain())]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                for task in either:
                    task.cancel()
        log.info("stopping")


def warn_if_unguarded(host: str, unguarded: dict[str, str]) -> None:
    """Warn of open ports. `unguarded` maps each port's flag to the flag that would protect it."""
    if not Address(host, 0).is_loopback:
        for flag, guard in unguarded.items():
            log.warning("anyone who can reach our %s on %s can use it; see %s", flag, host, guard)


@contextlib.contextmanager
def binding(flag: str, host: str, port: int) -> Iterator[None]:
    """Turn a failure to bind into a start-up error that names the port's flag."""
    try:
        yield
    except OSError as error:
        where = Address(host, port)
        raise StartupError(f"cannot listen on {where} ({flag}): {describe(error)}") from None


def on_stop_signal(callback: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, callback)


@contextlib.contextmanager
def on_hangup(callback: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, callback)
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def raise_open_file_limit() -> None:
    # A stream takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10240):  # macOS refuses its own hard limit
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
