"""While a key is rotated, its label shows who still uses it."""

import io
import json

import pytest
import yaml

from lockstep_cli import cli
from pd_proxy.tenancy.keys import resolve_tenants
from proxy_core.config.keys import labelled_key
from tests.support.rig import bearer
from tests.system.diagnosis.lines import line_of
from tests.system.tenants.parts import log_lines

# Another release or front door must give this key the same label.
OLD, OLD_LABEL, NEW = "s3cret-old", "99d74ec3", "s3cret-new"
KEY_FILE = f"# s3cret-older\n{OLD}  # label=s3cret-oldest\n{NEW} label=2027-01  # the job\n"


def uses(status):
    return {(key["tenant"], key["label"]): key["requests"] for key in status["keys"]}


async def test_a_rotation(rig, tmp_path, caplog):
    engine = await rig.sim("decode", connector="none")
    (keys := tmp_path / "a.keys").write_text(KEY_FILE)
    config = {"connector": "none", "decode": [engine.address], "api-key": ["s3cret-3 label=flag"]}
    config["tenants"] = {"a": {"key-files": ["a.keys"]}}
    (path := tmp_path / "lockstep.yaml").write_text(yaml.safe_dump(config))
    pd = await rig.pd("--config", path, "--usage-log", log := tmp_path / "usage.jsonl")
    await pd.until_serving()
    for key, label in ((OLD, OLD_LABEL), (NEW, "2027-01"), (OLD, OLD_LABEL)):
        (await line_of(caplog, await pd.post(headers=bearer(key)))).has(tenant="a", key=label)
    assert [line["key"] for line in await log_lines(log, 3)] == [OLD_LABEL, "2027-01", OLD_LABEL]
    status, metrics = await pd.status(), (await pd.get("/metrics")).body.decode()
    assert uses(status) == {("default", "flag"): 0, ("a", OLD_LABEL): 2, ("a", "2027-01"): 1}
    assert [key["idle_seconds"] is None for key in status["keys"]] == [True, False, False]
    assert f'lockstep_key_requests_total{{key="{OLD_LABEL}",tenant="a"}} 2.0' in metrics
    assert "s3cret" not in caplog.text + json.dumps(status) + metrics + log.read_text()

    keys.write_text(f"{NEW} label=2027-01")
    assert (await pd.post(path="/reload")).status == 200
    assert uses(await pd.status()) == {("default", "flag"): 0, ("a", "2027-01"): 1}
    assert (await pd.post(headers=bearer(OLD))).status == 401


async def test_a_dp_proxy_counts_the_keys_of_its_flag(rig):
    rank = await rig.sim("decode", connector="none")
    dp = await rig.dp("--rank", rank.address, "--api-key", OLD, "--api-key", f"{NEW} label=new")
    await dp.until_serving()
    assert (await dp.post(headers=bearer(NEW))).status == 200
    assert uses(await dp.status()) == {("default", OLD_LABEL): 0, ("default", "new"): 1}


def test_the_command_says_which_label_is_which_key(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(KEY_FILE))
    assert cli.main(["key-label"]) == 0
    assert capsys.readouterr().out.split() == [OLD_LABEL, "2027-01"]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ([f"{OLD} label={OLD}"], "cannot hold a key"),
        ([f"{OLD} label=was-{OLD}"], "cannot hold a key"),
        ([OLD, f"{NEW} label={OLD}"], "cannot hold a key"),
        ([f"{OLD} label=x", f"{NEW} label=x"], "the same label"),
        ([f"{OLD} label=two s3cret words"], "1 to 40 letters"),
        ([f"{OLD} label="], "1 to 40 letters"),
        (["changeme label=x"], "placeholder"),
        # What `$KEY label=x` leaves, if the variable is not set.
        ([" label=x"], "empty"),
    ],
)
def test_a_label_that_would_mislead_or_leak_is_refused(tmp_path, keys, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        resolve_tenants({"a": {"keys": list(map(labelled_key, keys))}}, tmp_path, [], {})
    assert "s3cret" not in str(refusal.value)
