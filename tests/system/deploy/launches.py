"""Every way in which deploy/ starts one of our commands, read as its runner would read it."""

import os
import re
import shlex
from dataclasses import dataclass
from unittest import mock

import dp_proxy.settings
import pd_proxy.configuration
from lockstep_cli import cli, join
from tests.system.deploy.files import DEPLOY, manifests, read_yaml

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"^ENV (LOCKSTEP_\w+)=(\S+)$", DOCKERFILE, re.MULTILINE))


@dataclass
class Launch:
    argv: list
    env: dict
    # Seconds from SIGTERM to SIGKILL.
    grace: float = 0

    def parse(self):
        program, *flags = self.argv
        with mock.patch.dict(os.environ, self.env):
            if program == "pd-proxy":
                return pd_proxy.configuration.parse(flags).process
            if program == "dp-proxy":
                return dp_proxy.settings.parse(flags)
            arguments = cli.make_parser().parse_args(flags)
            return join.read_settings(arguments) if flags[0] == "join" else arguments


def compose():
    return {
        name: Launch(
            shlex.split(service["command"]),
            IMAGE_ENV | service.get("environment", {}),
            float(service.get("stop_grace_period", "10s").removesuffix("s")),
        )
        for name, service in read_yaml(DEPLOY / "compose.yaml")["services"].items()
    }


def systemd(fill_in_keys=True):
    """Each unit with its example settings. A key is filled in with its own name."""
    launches = {}
    for unit in sorted((DEPLOY / "systemd").glob("*.service")):
        lines = _assignments(unit)
        options = dict(lines)
        env = dict(value.split("=", 1) for name, value in lines if name == "Environment")
        example = unit.with_name(os.path.basename(options["EnvironmentFile"]))
        for name, value in _assignments(example):
            env[name] = value or (name if fill_in_keys else "")
        argv = shlex.split(options["ExecStart"].removeprefix("/opt/lockstep/bin/"))
        launches[unit.stem] = Launch(argv, env, float(options.get("TimeoutStopSec", 90)))
    return launches


def kubernetes():
    """A secret's value is the name of its key."""
    launches = {}
    for deployment in manifests("Deployment").values():
        pod = deployment["spec"]["template"]["spec"]
        for container in pod["containers"]:
            if container["image"] == "lockstep":
                env = {
                    entry["name"]: entry.get("value") or entry["valueFrom"]["secretKeyRef"]["key"]
                    for entry in container["env"]
                }
                grace = pod["terminationGracePeriodSeconds"] - pre_stop_seconds(container)
                launches[container["name"]] = Launch(container["command"], IMAGE_ENV | env, grace)
    return launches


def pre_stop_seconds(container):
    return container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0


def _assignments(path):
    return re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE)
