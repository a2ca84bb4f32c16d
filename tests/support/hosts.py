"""Hosts that are network namespaces, on a network of the test's own with no route out.

The namespaces have no names, and last only as long as the processes in them. So tests can run at
once, use any address and port, and leave nothing behind even if they are killed.
"""

import asyncio
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import until

PATIENCE = 60
_PROGRAMS = ("unshare", "nsenter", "setpriv", "ip", "mount", "curl")
# When the first process of a PID namespace ends, so does all that it has started.
_OWN_PIDS = ("unshare", "--pid", "--kill-child")
# The last command holds the namespace until its input closes.
_HOLD = "echo ready && exec cat"


class Process:
    """A program that runs in the background on a host."""

    def __init__(self, popen, log):
        self.popen = popen
        self._log = log

    @property
    def log(self):
        return self._log.read_text()

    async def until_logged(self, text):
        await until(lambda: text in self.log or self.popen.poll() is not None, PATIENCE)
        assert text in self.log, self.log

    def kill(self):
        if self.popen.returncode is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()


class Host:
    """One machine, with loopback and one address on the network."""

    def __init__(self, network, address, holder):
        self.address = address
        self._network = network
        self._enter = _entering(holder)
        self._env = network.env | {"XDG_STATE_HOME": str(network.directory / address)}

    def start(self, *command, env=None):
        log = self._network.directory / f"{len(self._network.processes)}-{self.address}.log"
        with log.open("wb") as output:
            popen = self._popen(command, env, stdout=output, stderr=output)
        self._network.processes.append(process := Process(popen, log))
        return process

    async def run(self, *command, env=None):
        """Run a program to its end. Return its exit status and its output."""
        process = self.start(*command, env=env)
        await until(lambda: process.popen.poll() is not None, PATIENCE)
        return process.popen.returncode, process.log

    async def http(self, url, body=None, headers=()):
        """Return the status and the JSON of the answer, or 0 and None if there is none."""
        flags = [f"-H{header}" for header in ("content-type: application/json", *headers)]
        flags += [] if body is None else ["-d", json.dumps(body)]
        command = ["curl", "--silent", "--max-time", 30, "-w", "\n%{http_code}", *flags, url]
        popen = self._popen(command, None, stdout=subprocess.PIPE)
        output, _ = await asyncio.to_thread(popen.communicate)
        text, _, status = output.rpartition(b"\n")
        return int(status), json.loads(text) if text else None

    async def until_status(self, port, accept, key="", at="127.0.0.1"):
        """Poll the /status of the proxy on this host until `accept` is true of it."""

        async def accepted():
            headers = [f"authorization: Bearer {key}"] if key else []
            code, status = await self.http(f"{at}:{port}/status", headers=headers)
            if code == 200 and accept(status):
                return status
            # Each poll starts a process, which must leave CPU for the others.
            await asyncio.sleep(0.1)
            return None

        return await until(accepted, PATIENCE)

    def _popen(self, command, env, **options):
        return subprocess.Popen(
            [*self._enter, "setpriv", "--pdeathsig", "KILL", *_OWN_PIDS, *map(str, command)],
            env=self._env | {"HOST_ADDRESS": self.address} | (env or {}),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )


class Network:
    """A switch, the hosts on it, and their /etc/hosts. Entering it skips where it cannot work."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []
        self.bin = directory / "bin"
        path = [self.bin, Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin", "/sbin"]
        self.env = {"PATH": os.pathsep.join(map(str, path)), "HOME": str(directory)}
        self._holders = []
        self._hosts = {}
        self._numbers = itertools.count()
        self._names = directory / "hosts"

    def __enter__(self):
        self.bin.mkdir()
        self.set_names({})
        if missing := [one for one in _PROGRAMS if not shutil.which(one, path=self.env["PATH"])]:
            pytest.skip(f"network namespaces need {', '.join(missing)}")
        script = (
            f"mount --bind {self._names} /etc/hosts && ip link add name switch type bridge && "
            "ip link set dev switch up && ip link add name probe type veth peer name probed "
            f"&& {' '.join(_OWN_PIDS)} true"
        )
        try:
            self._switch = self._hold(["unshare", "--map-root-user", "--net", "--mount"], script)
        except OSError as error:
            self.__exit__()
            pytest.skip(f"cannot make network namespaces here: {error}")
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for holder in self._holders:
            holder.communicate()

    def set_names(self, addresses_by_name):
        lines = [f"{at} {name}\n" for name, at in addresses_by_name.items()]
        self._names.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def host(self, address):
        """Return the host with this address in a /24, which is made if it is new."""
        if address not in self._hosts:
            cable, switch = f"cable{next(self._numbers)}", self._switch.pid
            script = (
                f"ip link set dev lo up && ip link add name eth0 type veth peer name {cable} "
                f"netns {switch} && ip address add {address}/24 dev eth0 && "
                f"ip link set dev eth0 up && nsenter --target {switch} --net "
                f"ip link set dev {cable} master switch up"
            )
            holder = self._hold([*_entering(self._switch), "unshare", "--net"], script)
            self._hosts[address] = Host(self, address, holder)
        return self._hosts[address]

    def logs(self):
        return "\n".join(f"$ {one.popen.args[-12:]}\n{one.log[-3000:]}" for one in self.processes)

    def _hold(self, prefix, script):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = subprocess.Popen(
            [*prefix, "sh", "-c", f"{script} && {_HOLD}"], env=self.env, text=True, **pipes
        )
        if holder.stdout.readline() != "ready\n":
            raise OSError(holder.communicate()[1].strip())
        self._holders.append(holder)
        return holder


def _entering(holder):
    namespaces = ("--user", "--net", "--mount", "--preserve-credentials")
    return ["nsenter", "--target", str(holder.pid), *namespaces, f"--wd={Path.cwd()}"]
