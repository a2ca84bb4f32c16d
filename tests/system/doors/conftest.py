import pytest

from tests.support.workers import running_processes


@pytest.fixture
async def processes(tmp_path):
    """Ask for it after `rig`, so that the engines outlast the front doors."""
    async with running_processes(tmp_path) as processes:
        yield processes
