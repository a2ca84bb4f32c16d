import pytest

from tests.support.workers import running_processes
from tests.system.fleet.conftest import fleet

__all__ = ["fleet"]


@pytest.fixture
async def processes(tmp_path):
    """Ask for it after `rig`, so that the engines outlast the front doors."""
    async with running_processes(tmp_path) as processes:
        yield processes
