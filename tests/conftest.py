import os

import pytest
import uvloop
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from lockstep_cli import local_cluster  # noqa: E402
from tests.support.rig import Rig  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A test may count on a free port staying free, so workers do not share any.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    number, workers = int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    first, last = local_cluster.PORT_RANGE
    share = (last - first) // workers
    local_cluster.PORT_RANGE = (first + number * share, first + (number + 1) * share)


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("LOCKSTEP_") or name == "OPENAI_API_KEY":
            monkeypatch.delenv(name)


@pytest.fixture
async def rig(tmp_path, caplog):
    """Proxies and engines in this process. A test must leave books at zero, and no error logged."""
    caplog.set_level("INFO")
    async with Rig(tmp_path) as rig:
        yield rig
        await rig.books_at_zero()
    records = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    assert [record.getMessage() for record in records if record.levelname == "ERROR"] == []
