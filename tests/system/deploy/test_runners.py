from tests.system.deploy.files import DEPLOY, needs, run


@needs("systemd-analyze")
def test_systemd_accepts_the_units(tmp_path):
    # It wants each ExecStart to exist.
    for program in ("pd-proxy", "dp-proxy", "lockstep"):
        (tmp_path / program).touch(0o755)
    units = []
    for unit in (DEPLOY / "systemd").glob("*.service"):
        units.append(tmp_path / unit.name)
        units[-1].write_text(unit.read_text().replace("/opt/lockstep/bin", str(tmp_path)))
    assert units
    # An unknown key or a bad value is only a warning. Those about other units are not ours.
    warnings = run("systemd-analyze", "verify", *units).stderr
    assert not any(unit.name in warnings for unit in units), warnings


@needs("docker-compose")
def test_compose_accepts_its_file():
    run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--quiet")
