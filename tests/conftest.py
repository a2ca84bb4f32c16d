"""Settings and fixtures that every test shares. docs/testing.md describes the suite."""

import asyncio
import gc
import os
import traceback

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from lockstep_cli import local_cluster  # noqa: E402
from tests.support import clock  # noqa: E402
from tests.support.doors import running_store  # noqa: E402
from tests.support.rig import Rig  # noqa: E402

# Every run tries the same Hypothesis examples, however slow the machine is.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A test may count on a free port staying free, so each xdist worker gets a range of its own.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    number, workers = int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    first, last = local_cluster.PORT_RANGE
    share = (last - first) // workers
    local_cluster.PORT_RANGE = (first + number * share, first + (number + 1) * share)

# Collect garbage as seldom as the proxies' own processes do.
gc.set_threshold(20_000, 2, 50)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Start enough workers to keep the cores busy, as the tests wait for over half the time."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return 2 * cores + 1


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Collect the last test's garbage, and hide whatever is left from later collections.

    A collection that walks every imported module stops all threads for up to half a second. The
    proxies that run in this process would take such a freeze for a stalled engine.
    """
    gc.collect()
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": clock.Loop}


@pytest.fixture(autouse=True, scope="session")
def one_clock():
    with pytest.MonkeyPatch.context() as monkeypatch:
        clock.install(monkeypatch)
        yield


@pytest.fixture
async def skipping_clock():
    """Let time pass only while the process is idle, and then at once."""
    async with clock.skipping():
        yield


@pytest.fixture(autouse=True, scope="session")
def no_state_at_home(tmp_path_factory):
    """For the proxies of fixtures that outlast one test."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """Keep the developer's own settings, key and state out of a test, and other tests' state."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in list(os.environ):
        if name.startswith("LOCKSTEP_") or name == "OPENAI_API_KEY":
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def reusable_ports():
    """Let a worker reuse the ports of its earlier tests, or it could use up its whole range."""
    if worker:
        local_cluster._handed_out.clear()


@pytest.fixture
async def rig(tmp_path, caplog):
    """Run proxies and engines in this process. Fail if a test logs an error or leaves work open."""
    caplog.set_level("INFO")
    async with Rig(tmp_path) as rig:
        yield rig
        await rig.books_at_zero()
    records = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    errors = [record for record in records if record.levelname == "ERROR"]
    assert [error.getMessage() for error in errors if not _is_aiohttp_race(error)] == []


def _is_aiohttp_race(record):
    """Recognise a harmless error that aiohttp can log while a simulated engine is being stopped.

    If a handler returns in the very turn of the loop in which aiohttp stops waiting for it, aiohttp
    sets the result of a future that it has just cancelled. The proxies do not serve with aiohttp.
    """
    if record.name != "aiohttp.server" or not record.exc_info:
        return False
    _, error, trace = record.exc_info
    innermost = traceback.extract_tb(trace)[-1]
    return isinstance(error, asyncio.InvalidStateError) and innermost.name == "_handle_request"


@pytest.fixture
async def store(monkeypatch):
    """Ask for it before `rig`, so that it outlasts the front doors."""
    monkeypatch.setattr("pd_proxy.doors.store.ALL_RETURN_WITHIN", 0)  # it has had no doors
    async with running_store() as server:
        yield server
