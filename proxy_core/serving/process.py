"""The life of a proxy process: logging, limits, signals and the exit status."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager

import uvloop

from proxy_core.errors import StartupError, describe
from registry.address import Address

log = logging.getLogger(__name__)


def run(program: str, log_level: str, service: AbstractAsyncContextManager[object]) -> int:
    """Keep the service open until a signal comes, and return the exit status."""
    start_logging(program, log_level)
    raise_open_file_limit()
    _calm_garbage_collector()
    try:
        uvloop.run(until_signalled(service))
    except StartupError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0
    except Exception:
        log.critical("stopping after an internal failure", exc_info=True)
        return 1
    return 0


def start_logging(program: str, log_level: str) -> None:
    logging.basicConfig(
        level=log_level.upper(), format=f"%(asctime)s %(levelname)s {program}: %(message)s"
    )
    # Our format shows none of these, and each would be looked up for every request's line.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


@contextlib.contextmanager
def binding(flag: str, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = Address(host, port)
        raise StartupError(f"cannot listen on {where} ({flag}): {describe(error)}") from None


def on_stop_signal(callback: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, callback)


def raise_open_file_limit() -> None:
    # A stream takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10240):  # macOS refuses its own hard limit
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def _calm_garbage_collector() -> None:
    # A collection stops every stream. Spare it the modules, and the objects of a burst of requests.
    gc.freeze()
    gc.set_threshold(20_000)


async def until_signalled(service: AbstractAsyncContextManager[object]) -> None:
    stop = asyncio.Event()
    on_stop_signal(stop.set)
    async with service:
        await stop.wait()
        log.info("stopping")
