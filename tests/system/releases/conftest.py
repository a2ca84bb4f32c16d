"""Run the proxies of earlier releases, and those of the working tree, as real processes.

A release is unpacked from the repository's history into a temporary folder. It uses the third-party
packages of the tests' own environment, so nothing is downloaded.
"""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from lockstep_cli.local_cluster import LocalCluster

# The commit of each release from which a cluster can be upgraded one process at a time.
RELEASES = ["cc394c8"]  # 0.1.0

ROOT = Path(__file__).parents[3]
LAUNCH = Path(__file__).with_name("launch.py")


class SourceTree:
    """A folder that holds one version of Lockstep, whose proxies a test can start."""

    def __init__(self, directory):
        self._directory = directory
        self._packages = {path.parent.name for path in directory.glob("*/__init__.py")}

    async def start(self, proxy, *more_flags):
        """Start one of the rig's proxies as a process that runs this tree's code."""
        await proxy.run(self._serve(proxy, more_flags), seconds=60)

    @asynccontextmanager
    async def _serve(self, proxy, more_flags):
        package = proxy.package.__name__
        command = (sys.executable, LAUNCH, self._directory, package, *proxy.flags, *more_flags)
        async with LocalCluster() as cluster:
            service = cluster.start(package, command, proxy.port)
            await cluster.wait_until(service, "/live")
            yield
            service.process.terminate()
            # The rig's engines must go on answering while the process drains.
            status = await asyncio.to_thread(service.process.wait, 30)
            log = service.log.read_text()
        assert status == 0, log
        assert "Traceback" not in log, log
        self._check_origin(package, files=json.loads(log.splitlines()[-1]))

    def _check_origin(self, package, files):
        """Check that every Lockstep module that the process loaded came from this tree."""
        ours = {name: file for name, file in files.items() if name.split(".")[0] in self._packages}
        assert package in ours
        assert [file for file in ours.values() if self._directory not in Path(file).parents] == []


def git(*arguments):
    return subprocess.run(
        ["git", "-C", ROOT, *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


def skip_without_history(commit):
    """Skip in an sdist or a shallow clone. In a full clone, a missing commit is a failure."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip(f"release {commit} comes from the git history, and this tree has none to read")
    is_shallow = git("rev-parse", "--is-shallow-repository").strip() == b"true"
    if is_shallow and not git("rev-parse", f"--disambiguate={commit}"):
        pytest.skip(f"release {commit} is not in this shallow clone; try `git fetch --unshallow`")


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    commit = request.param
    skip_without_history(commit)
    directory = tmp_path_factory.mktemp(f"release-{commit}")
    subprocess.run(["tar", "-x", "-C", directory], input=git("archive", commit), check=True)
    return SourceTree(directory)


@pytest.fixture
def working_tree():
    return SourceTree(ROOT)
