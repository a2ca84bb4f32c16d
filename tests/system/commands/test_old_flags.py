import pytest

from pd_proxy.config import configuration
from proxy_core.endpoints.spec import EndpointSpec


def parse(argv):
    return configuration.parse(argv).process


def specs(text):
    return list(map(EndpointSpec.parse, text.split()))


@pytest.mark.parametrize(
    ("line", "prefill", "decode"),
    [
        ("--prefiller-hosts a b --prefiller-ports 1 2 --decoder-hosts c", "a:1 b:2", "c:8200"),
        ("--prefiller-host a,b --prefiller-port 1,2 --decoder-port 3", "a:1 b:2", "127.0.0.1:3"),
        ("--prefiller-host a --prefiller-port 1,2 --num-prefillers 2", "a:1 a:2", ""),
        ("--decoder-host a,b --decoder-port 1", "", "a:1 b:1"),
        (
            "--prefiller-host a --num-prefillers 2 --num-decoders 1",
            "a:8100 a:8101",
            "127.0.0.1:8200",
        ),
        ("--prefiller-host a b --prefiller-port 1 2", "a:1 b:2", ""),
        (
            "--prefill a:1,dp=4 --prefiller-hosts b --prefiller-dp-size 2",
            "a:1,dp=4 b:8100,dp=2",
            "",
        ),
        ("--decode a:1 --decoder-dp-size 2", "", "a:1,dp=2"),
        ("--prefiller-hosts a b --p2p-connector-port 7", "a:8100,kv=a:7 b:8100,kv=b:7", ""),
        (
            "--prefill a:1 --prefill b:1,kv=c:2 --p2p-connector-host k",
            "a:1,kv=k:5710 b:1,kv=c:2",
            "",
        ),
        ("--decoder-p2p-connector-host a --decoder-p2p-connector-port 1", "", ""),
    ],
)
def test_the_engines_that_a_line_names(line, prefill, decode):
    settings = parse(line.split())
    assert (settings.prefill, settings.decode) == (specs(prefill), specs(decode))


@pytest.mark.parametrize(
    ("line", "connector"),
    [
        ("--p2p-connector-host a --decoder-first", "offloading"),
        ("--p2p-connector-port 1 --p2p", "offloading-p2p"),
        ("--p2p-connector-port 1 --connector offloading-p2p", "offloading-p2p"),
        ("--telemetry-port 5768", "lmcache"),
        ("--decoder-p2p-connector-port 1", "nixl"),
    ],
)
def test_the_connector_that_a_line_implies(line, connector):
    assert parse(line.split()).connector == connector


def test_they_have_variables_too(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PD_PREFILLER_HOSTS", "a b")
    monkeypatch.setenv("LOCKSTEP_PD_P2P", "true")
    monkeypatch.setenv("LOCKSTEP_PD_DECODER_FIRST", "0")
    monkeypatch.setenv("VLLM_P2P_SIDE_CHANNEL_PORT", "7")
    settings = parse([])
    assert settings.prefill == specs("a:8100,kv=a:7 b:8100,kv=b:7")
    assert (settings.connector, settings.decoder_first) == ("offloading-p2p", False)
