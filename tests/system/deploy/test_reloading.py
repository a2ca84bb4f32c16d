"""Each runner's way of reloading, tried on a front door that starts as that runner starts it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import pytest

from lockstep_cli.local_cluster import free_port
from tests.support.rig import Client
from tests.support.waiting import until
from tests.system.deploy import launches
from tests.system.deploy.files import ROOT, needs

CONFIG = "/etc/lockstep/pd-proxy.yaml"
MISTAKE, CURE = "conector: nixl\n", "did you mean connector?"


class Machine:
    """Runs a runner's processes on loopback, with a temporary directory as the root."""

    def __init__(self, root, http, stack):
        self.root, self._stack = root, stack
        self.config = Path(f"{root}{CONFIG}")
        self.log = root / "log"
        self.front_door = Client(http, free_port())
        self._headers = {}

    def start(self, argv, env):
        program = Path(sys.executable).with_name(argv[0])
        env = env | {"PYTHONPATH": str(ROOT)}  # the script may be that of another clone
        with self.log.open("a") as log:
            process = subprocess.Popen([program, *argv[1:]], env=env, stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    async def start_front_door(self, argv, env):
        if key := env.get("LOCKSTEP_PD_ADMIN_KEY"):
            self._headers = {"Authorization": f"Bearer {key}"}
        # The store's name means nothing on this machine.
        env = {name: it for name, it in env.items() if name != "LOCKSTEP_PD_SHARED_STATE"}
        argv = [str(free_port()) if word == "30003" else word for word in argv]
        ports = (f"--port={self.front_door.port}", f"--register-port={free_port()}")
        process = self.start([*argv, "--host=127.0.0.1", *ports, f"--state-dir={self.root}"], env)
        await until(self.reloads, seconds=60)
        return process

    def on_our_port(self, argv, launch):
        usual = str(launch.parse().port)
        assert any(word == usual or f"127.0.0.1:{usual}/" in word for word in argv)
        return [word.replace(usual, str(self.front_door.port)) for word in argv]

    async def reloads(self):
        """Return `config` from /status, or None if the front door is not listening yet."""
        with suppress(aiohttp.ClientConnectionError):
            status = await self.front_door.ask("GET", "/status", headers=self._headers)
            return status.json["config"]

    async def until_deployed(self, name):
        async def is_deployed():
            status = await self.front_door.ask("GET", "/status", headers=self._headers)
            return name in [one["name"] for one in status.json["deployments"]]

        await until(is_deployed)

    async def until_logged(self, text):
        await until(lambda: text in self.log.read_text(), seconds=30)

    def save(self, text):
        """Replace the file by a rename, as editors do."""
        draft = self.config.with_suffix(".new")
        draft.write_text(text)
        draft.replace(self.config)

    def project(self, version, text, **secret):
        """Update the files in the steps that the kubelet takes for a projected volume."""
        volume = self.config.parent
        data, new_data, directory = volume / "..data", volume / "..data_tmp", volume / version
        old = data.resolve() if data.exists() else None
        directory.mkdir()
        files = {self.config.name: text, **secret}
        for name, content in files.items():
            (directory / name).write_text(content)
        new_data.symlink_to(version)
        new_data.replace(data)
        for name in files:
            if not (volume / name).is_symlink():
                (volume / name).unlink(missing_ok=True)
                (volume / name).symlink_to(f"..data/{name}")
        if old:
            shutil.rmtree(old)


@pytest.fixture
async def machine(tmp_path):
    async with aiohttp.ClientSession() as http:
        with ExitStack() as stack:
            yield Machine(tmp_path, http, stack)


def with_deployment(launch, name):
    return f"{launch.files[CONFIG]}deployments:\n  {name}: {{}}\n"


async def test_a_pod_follows_its_config_map(machine):
    proxy, sidecar = (launches.kubernetes()[name] for name in ("pd-proxy", "reloader"))
    proxy_argv = proxy.argv_under(machine.root)
    sidecar.argv = machine.on_our_port(sidecar.argv, proxy)
    sidecar_argv = sidecar.argv_under(machine.root)
    machine.project("..1", proxy.files[CONFIG])

    # A pod's containers come up in any order.
    reloader = machine.start(sidecar_argv, sidecar.env)
    await machine.until_logged("no answer")
    await machine.start_front_door(proxy_argv, proxy.env)
    await machine.until_logged("..1/pd-proxy.yaml: 200")

    machine.project("..2", with_deployment(proxy, "second"))
    await machine.until_deployed("second")

    machine.project("..3", MISTAKE)
    await machine.until_logged("..3/pd-proxy.yaml: 400")
    assert CURE in (await machine.reloads())["error"]
    await machine.until_deployed("second")

    machine.project("..4", with_deployment(proxy, "mended"))
    await machine.until_logged("..4/pd-proxy.yaml: 200")
    await machine.until_deployed("mended")
    assert await machine.reloads() == {"reloads": 3, "error": "", "needs_restart": []}

    # The file's own example of tenants, and then a change to the Secret alone.
    with_tenants = re.sub(r"(?m)^# (tenants:|  )", r"\1", proxy.files[CONFIG])
    machine.project("..5", proxy.files[CONFIG], chat="old", batch="other")
    for version, key in (("..6", "old"), ("..7", "new")):
        machine.project(version, with_tenants, chat=key, batch="other")
        await machine.until_logged(f"{version}/pd-proxy.yaml: 200")
    for key, is_refused in (("old", True), ("new", False)):
        headers = {"Authorization": f"Bearer {key}"}
        answer = await machine.front_door.ask("GET", "/v1/models", headers=headers)
        assert (answer.status == 401) == is_refused

    reloader.terminate()
    assert reloader.wait(10) == 0


@needs("curl")
async def test_systemctl_reload_fails_with_the_reason_for_a_refused_file(machine):
    proxy = launches.systemd()["pd-proxy"]
    env = proxy.env | {"PATH": os.environ["PATH"], "LOCKSTEP_PD_ADMIN_KEY": "a\\n'b\"$c&/*"}
    await machine.start_front_door(proxy.argv_under(machine.root), env)
    command = machine.on_our_port(launches.reload_command(), proxy)

    def reload():
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)

    machine.save(with_deployment(proxy, "second"))
    assert reload().returncode == 0
    machine.save(MISTAKE)
    refused = reload()
    assert refused.returncode != 0
    assert CURE in refused.stdout
    await machine.until_deployed("second")


async def test_a_signal_reloads_the_compose_file_s_front_door(machine):
    proxy = launches.compose()["pd-proxy"]
    process = await machine.start_front_door(proxy.argv_under(machine.root), proxy.env)
    machine.save(with_deployment(proxy, "second"))
    process.send_signal(signal.SIGHUP)
    await machine.until_deployed("second")
