"""Every way in which deploy/ starts one of our commands, read as its runner would read it."""

import os
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import yaml

import dp_proxy.settings
import pd_proxy.config.configuration
from lockstep_cli import cli, join
from tests.system.deploy.files import DEPLOY, manifests, read_yaml

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
PD_UNIT = DEPLOY / "systemd" / "pd-proxy.service"
IMAGE_ENV = dict(re.findall(r"^ENV (LOCKSTEP_\w+)=(\S+)$", DOCKERFILE, re.MULTILINE))


@dataclass
class Launch:
    argv: list
    env: dict
    # Seconds from SIGTERM to SIGKILL.
    grace: float = 0
    # The text of each file that the runner provides, by the path at which the process sees it.
    files: dict = field(default_factory=dict)

    def argv_under(self, root):
        """Write the files under `root`, and return the command line that finds them there."""
        argv = self.argv
        for path, text in self.files.items():
            copy = Path(f"{root}{path}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
            argv = [word.replace(path, str(copy)) for word in argv]
        return argv

    def parse(self):
        with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, self.env):
            program, *flags = self.argv_under(root)
            if program == "pd-proxy":
                return pd_proxy.config.configuration.parse(flags).process
            if program == "dp-proxy":
                return dp_proxy.settings.parse(flags)
            arguments = cli.make_parser().parse_args(flags)
            return join.read_settings(arguments) if flags[0] == "join" else arguments


def compose_services():
    """Each variable has its default."""
    text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def compose():
    return {
        name: Launch(
            shlex.split(service["command"]),
            IMAGE_ENV | service.get("environment", {}),
            float(service.get("stop_grace_period", "10s").removesuffix("s")),
            _bound_files(service),
        )
        for name, service in compose_services().items()
        if "build" in service
    }


def _bound_files(service):
    """Only directories count, since a bound file does not follow a rename."""
    mounts = (volume.split(":")[:2] for volume in service.get("volumes", ()))
    return {
        f"{target}/{file.name}": file.read_text()
        for source, target in mounts
        if source.startswith("./")
        for file in (DEPLOY / source).iterdir()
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
        configs = unit.parent.glob(f"{unit.stem}.yaml")
        files = {f"/etc/lockstep/{config.name}": config.read_text() for config in configs}
        launches[unit.stem] = Launch(argv, env, float(options.get("TimeoutStopSec", 90)), files)
    return launches


def kubernetes():
    """A secret's value is the name of its key."""
    launches = {}
    for deployment in manifests("Deployment").values():
        pod = deployment["spec"]["template"]["spec"]
        for container in pod["containers"]:
            if container["image"] == "lockstep":
                env = environment_of(container)
                grace = pod["terminationGracePeriodSeconds"] - pre_stop_seconds(container)
                launches[container["name"]] = Launch(
                    container["command"], IMAGE_ENV | env, grace, _mounted_files(pod, container)
                )
    return launches


def environment_of(container):
    env = {}
    for entry in container["env"]:
        value = entry.get("value") or entry["valueFrom"]["secretKeyRef"]["key"]
        env[entry["name"]] = expanded(value, env)
    return env


def expanded(text, env):
    """A variable can name only those that come before it."""
    return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)


def sources_of(volume):
    return volume["projected"]["sources"] if "projected" in volume else [volume]


def _mounted_files(pod, container):
    config_maps = {name: each["data"] for name, each in manifests("ConfigMap").items()}
    for each in read_yaml(DEPLOY / "kubernetes" / "kustomization.yaml")["configMapGenerator"]:
        paths = (DEPLOY / "kubernetes" / name for name in each.get("files", ()))
        config_maps[each["name"]] = {path.name: path.read_text() for path in paths}
    volumes = {
        volume["name"]: config_maps[source["configMap"]["name"]]
        for volume in pod["volumes"]
        for source in sources_of(volume)
        if "configMap" in source
    }
    return {
        f"{mount['mountPath']}/{name}": text
        for mount in container.get("volumeMounts", ())
        for name, text in volumes.get(mount["name"], {}).items()
    }


def reload_command():
    """The PD proxy's ExecReload, split as systemd splits it."""
    [line] = (it for name, it in _assignments(PD_UNIT) if name == "ExecReload")
    assert not set(line) & set("$%\\"), "systemd would expand these"
    return shlex.split(line)


def pre_stop_seconds(container):
    return container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0


def _assignments(path):
    return re.findall(r"^(\w+)=(.*)$", path.read_text().replace("\\\n", " "), re.MULTILINE)
