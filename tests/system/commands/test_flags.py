from pathlib import Path

import pytest

from dp_proxy import settings as dp
from pd_proxy.config import configuration as pd
from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address


def test_the_defaults_that_scripts_rely_on(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    front, node = pd.parse([]).process, dp.parse([])
    assert (front.host, front.port, front.register_port) == ("127.0.0.1", 10001, 30002)
    assert (front.lease, front.connector, front.max_body_size) == (15, "nixl", 128 * 2**20)
    assert (node.port, node.register_port, node.notify_port) == (10004, 30006, 30005)
    assert (node.pd_proxy, node.heartbeat) == ([Address("127.0.0.1", 30002)], 3)
    assert (node.dp_size, node.idle_after, node.idle_mode) == (2, 0.0005, "token")
    assert (node.state_dir, node.engine_api_key) == (Path("/state/lockstep"), "")


def test_the_command_line_beats_the_environment(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PD_PORT", "1")
    monkeypatch.setenv("LOCKSTEP_PD_LEASE", "not read")
    monkeypatch.setenv("LOCKSTEP_PD_PREFILL", "a:1,dp=2,b:2 [::1]:3")
    monkeypatch.setenv("LOCKSTEP_PD_DECODE", "a:1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    settings = pd.parse(["--lease", "2", "--decode", "c:4", "--engine-api-key", ""]).process
    assert (settings.port, settings.lease, settings.engine_api_key) == (1, 2, "")
    assert settings.prefill == list(map(EndpointSpec.parse, ["a:1,dp=2", "b:2", "[::1]:3"]))
    assert settings.decode == [EndpointSpec.parse("c:4")]


def test_dp_size_defaults_to_the_ranks_named():
    assert dp.parse(["--rank", "a:1", "--rank", "a:2,dp=2"]).dp_size == 3


@pytest.mark.parametrize(
    ("settings", "line", "cause"),
    [
        (pd, "--port 99999", "--port: '99999' is not a port"),
        (pd, "--connector nccl", "not one of: nixl"),
        (pd, "--prefill host", "--prefill: 'host' has no port"),
        (pd, "--decode a:1 --decode http://a:1/", "a:1 is named twice"),
        (pd, "--lease nan", "not a number of seconds"),
        (pd, "--lease 0", "above 0"),
        (pd, "--max-body-size lots", "not a size"),
        (pd, "--engine-api-key é", "cannot carry"),
        (pd, "--prot 1", "unrecognized arguments: --prot"),
        (pd, "--prefiller-hosts a b --prefiller-ports 1 2 3", "2 prefiller hosts do not pair up"),
        (pd, "--decoder-port 1,x", "'x' is not a port"),
        (pd, "--decoder-port 65535 --num-decoders 2", "would end at port 65536"),
        (pd, "--connector nixl --telemetry-port 1", "--telemetry-port is for lmcache"),
        (pd, "--p2p --connector offloading", "--p2p is for offloading-p2p"),
        (pd, "--decoder-first", "--decoder-first cannot work with nixl"),
        (pd, "--connector p2p-nccl --max-local-prefill 1", "unsafe with p2p-nccl"),
        (pd, "--connector ascend-simple --max-local-prefill 1", "unsafe with ascend-simple"),
        (pd, "--connector p2p-nccl --decode a:1,dp=2", "cannot address the ranks"),
        (pd, "--api-key=", "--api-key: it is empty"),
        (pd, "--keyless-register-port 1", "needs --cluster-key"),
        (dp, "--cluster-key=", "--cluster-key: it is empty"),
        (dp, "--allow-network everyone", "not an IP address or a network"),
        (dp, "--advertise 0.0.0.0:1", "wildcard"),
        (dp, "--group-nodes 2", "--group-nodes needs --group"),
        (dp, "--group g --group-nodes 201", "at most 200 nodes"),
        (dp, "--group=", "--group"),
        (dp, "--filler-tokens 8", "at least 16"),
        (dp, "--notifies-per-step 0", "--notifies-per-step"),
        (dp, "--dp-size 0", "above 0"),
        (dp, "--dp-size 1 --rank a:1 --rank a:2", "names 2 ranks, but --dp-size is 1"),
    ],
)
def test_a_bad_flag_gets_one_line(capsys, settings, line, cause):
    with pytest.raises(SystemExit, match="2"):
        settings.parse(line.split())
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize("name", ["API_KEY", "CLUSTER_KEY", "ALLOW_NETWORK", "SSL_CERTFILE"])
def test_an_empty_variable_does_not_open_the_door(monkeypatch, capsys, name):
    monkeypatch.setenv(f"LOCKSTEP_PD_{name}", "")
    with pytest.raises(SystemExit):
        pd.parse([])
    assert f"$LOCKSTEP_PD_{name}: it is empty" in capsys.readouterr().err


def test_a_bad_variable_is_named(monkeypatch, capsys):
    monkeypatch.setenv("LOCKSTEP_DP_DP_SIZE", "four")
    with pytest.raises(SystemExit):
        dp.parse([])
    assert "$LOCKSTEP_DP_DP_SIZE: 'four'" in capsys.readouterr().err
