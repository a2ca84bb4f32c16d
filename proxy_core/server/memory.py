"""When a process collects its garbage, and when it returns freed memory to the system."""

import asyncio
import ctypes
import gc
import platform
import time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_SHARE_OF_TIME_TO_COLLECT = 0.001


def calm_garbage_collector() -> None:
    # A collection pauses every stream. Freezing keeps the imported modules out of it, and a high
    # first threshold keeps a burst of requests from triggering it.
    gc.freeze()
    # Collect the middle generation often, because closed connections pile up in it.
    gc.set_threshold(20_000, 2, 50)


async def collect_old_garbage(least_wait: float = 60.0) -> None:
    """Free what lived long before it died, such as a member that was removed.

    Requests leave so little garbage that the thresholds alone would take days to reach it.
    """
    wait = least_wait
    while True:
        await asyncio.sleep(wait)
        began = time.thread_time()
        gc.collect()
        return_freed_memory()
        wait = max(least_wait, (time.thread_time() - began) / _SHARE_OF_TIME_TO_COLLECT)


def keep_freed_memory() -> None:
    # By default glibc returns a long prompt's buffers to the kernel, and the next request faults
    # every page in again. That was a third of such a request's CPU. Larger buffers still go back.
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
