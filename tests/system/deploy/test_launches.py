import json
import re
import shlex

import pytest
import yaml

import dp_proxy.settings
import pd_proxy.config.settings
from lockstep_cli import cli
from tests.system.deploy import launches
from tests.system.deploy.files import DEPLOY, MANUAL, read_yaml
from tests.system.deploy.launches import DOCKERFILE, IMAGE_ENV, Launch

LAUNCHES = {
    f"{runner.__name__}-{name}": launch
    for runner in (launches.compose, launches.systemd, launches.kubernetes)
    for name, launch in runner().items()
    if name != "reloader"  # which test_reloading.py runs
}
PROXIES = [name for name, launch in LAUNCHES.items() if launch.argv[0] != "lockstep"]


@pytest.mark.parametrize("name", LAUNCHES)
def test_it_parses(name):
    LAUNCHES[name].parse()


@pytest.mark.parametrize("name", PROXIES)
def test_a_proxy_can_be_reached_and_is_given_time_to_drain(name):
    launch = LAUNCHES[name]
    settings = launch.parse()
    assert settings.host == "0.0.0.0"
    assert launch.grace > settings.drain_timeout
    if launch.argv[0] == "dp-proxy":
        assert 0 not in (settings.link_port, settings.group_port)


@pytest.mark.parametrize("name", [name for name in PROXIES if name.endswith("pd-proxy")])
def test_no_flag_or_variable_keeps_a_reload_from_changing_a_setting(name):
    launch = LAUNCHES[name]
    assert launch.parse().sse_keep_alive_interval == 15
    flags = {word.partition("=")[0][2:] for word in launch.argv if word.startswith("--")}
    fixed = {flag.replace("-", "_") for flag in flags}
    fixed |= {variable.removeprefix("LOCKSTEP_PD_").lower() for variable in launch.env}
    reloaded = pd_proxy.config.settings.PER_DEPLOYMENT | pd_proxy.config.settings.RELOADABLE
    assert fixed & reloaded <= {"api_key", "admin_key", "metrics_key", "engine_api_key"}
    [config] = launch.files.values()
    assert not [key for key in yaml.safe_load(config) if key.endswith("-key")]


def test_only_ranks_without_a_collective_are_independent():
    nodes = {name: LAUNCHES[name].parse() for name in PROXIES if name.endswith("dp-proxy")}
    assert {name for name, node in nodes.items() if node.independent} == {
        "systemd-dp-proxy",
        "kubernetes-dp-proxy",
    }
    assert not LAUNCHES["compose-engines"].parse().stock


def test_each_unit_has_its_own_state_directory():
    directories = []
    for name in ("pd-proxy", "dp-proxy"):
        unit = (DEPLOY / "systemd" / f"{name}.service").read_text()
        directories += re.findall(r"^StateDirectory=(.*)$", unit, re.MULTILINE)
        assert str(LAUNCHES[f"systemd-{name}"].parse().state_dir) == f"%S/{directories[-1]}"
    assert len(set(directories)) == 2


def test_every_variable_is_a_flag(capsys):
    # The parsers pass over a variable that they do not know.
    with pytest.raises(SystemExit):
        cli.make_parser().parse_args(["join", "--help"])
    helps = {
        "JOIN": capsys.readouterr().out,
        "PD": pd_proxy.config.settings.make_flags().parser.format_help(),
        "DP": dp_proxy.settings.make_flags().parser.format_help(),
    }
    known = {
        f"LOCKSTEP_{program}_{flag.upper().replace('-', '_')}"
        for program, text in helps.items()
        for flag in re.findall(r"^  --([\w-]+)", text, re.MULTILINE)
    }
    files = [MANUAL, *(path for path in DEPLOY.rglob("*") if path.is_file())]
    used = {name for path in files for name in re.findall(r"LOCKSTEP_\w+", path.read_text())}
    assert used
    assert used - known == set()


def test_the_manual_s_command_lines_parse():
    text = MANUAL.read_text().replace("\\\n", " ")
    lines = re.findall(r"^((?:pd-proxy|dp-proxy|lockstep) .*?)(?: &)?$", text, re.MULTILINE)
    assert lines
    for line in lines:
        Launch(shlex.split(line.replace("$CLUSTER_KEY", "correct horse")), {}).parse()


@pytest.mark.parametrize("name", launches.systemd())
def test_a_unit_refuses_to_start_until_its_keys_are_filled_in(name, capsys):
    with pytest.raises(SystemExit):
        launches.systemd(fill_in_keys=False)[name].parse()
    assert "_KEY: it is empty" in capsys.readouterr().err


def test_compose_keeps_each_proxy_s_state_in_a_volume_that_it_may_write():
    compose = read_yaml(DEPLOY / "compose.yaml")
    [directory] = re.findall(r"^RUN mkdir .* (\S+)$", DOCKERFILE.partition("\nUSER ")[2], re.M)
    assert directory == "/home/lockstep/.local/state/lockstep"
    for proxy in ("pd", "second-pd", "dp"):
        assert f"{proxy}-state" in compose["volumes"]
        assert f"{proxy}-state:{directory}" in compose["services"][f"{proxy}-proxy"]["volumes"]


def test_the_image_runs_a_front_door_as_a_numbered_user():
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2]
    instructions = dict(re.findall(r"^([A-Z]+) (.*)$", last_stage, re.MULTILINE))
    assert int(instructions["USER"]) > 0
    assert Launch(json.loads(instructions["CMD"]), IMAGE_ENV).parse().host == "0.0.0.0"


def test_the_compose_services_name_each_other_s_ports():
    services = read_yaml(DEPLOY / "compose.yaml")["services"]
    pd, dp, sim = (launches.compose()[name].parse() for name in ("pd-proxy", "dp-proxy", "engines"))
    assert sim.host == services["engines"]["hostname"] == "engines"
    doors = "pd-proxy", "second-pd-proxy"
    assert sim.pd_proxy == [f"{door}:{pd.keyless_register_port}" for door in doors]
    assert [one.authority for one in dp.pd_proxy] == [f"{it}:{pd.register_port}" for it in doors]
    assert sim.dp_proxy == [f"dp-proxy:{dp.register_port}"]
    assert sim.notify == [f"dp-proxy:{dp.notify_port}"]
    assert sim.ranks == dp.dp_size
    assert services["pd-proxy"]["ports"] == [f"127.0.0.1:{pd.port}:{pd.port}"]
