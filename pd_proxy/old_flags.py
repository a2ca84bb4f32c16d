"""The flags of the example proxies that come with vLLM, vllm-ascend and LMCache."""

import os
from typing import Any

from pd_proxy.connectors.offloading import SIDE_CHANNEL_PORT
from proxy_core.config.flags import Flags
from proxy_core.config.values import count, port_number
from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address, parse_host
from registry.messages import MAX_DP_SIZE

_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_PORTS = {"prefiller": 8100, "decoder": 8200}
_PORT_VARIABLE = "VLLM_P2P_SIDE_CHANNEL_PORT"


def add(flags: Flags) -> None:
    flags.begin_group("flags of the example proxies that this replaces")
    for role in _DEFAULT_PORTS:
        for ending in ("s", ""):
            flags.add_list(f"--{role}-host{ending}", parse_host, "HOST", f"the {role}s' hosts")
            flags.add_list(f"--{role}-port{ending}", _port, "PORT", f"the {role}s' ports")
        flags.add(f"--num-{role}s", count, None, "N", "with one host and port: N ports in a row")
        flags.add(f"--{role}-dp-size", _dp_size, None, "N", f"ranks behind each {role}'s port")
    flags.add("--p2p-connector-host", parse_host, None, "HOST", "the prefillers' KV host")
    flags.add("--p2p-connector-port", _port, None, "PORT", "their KV port, before the rank")
    flags.add_switch("--p2p", "the same as --connector offloading-p2p")
    flags.add("--decoder-p2p-connector-host", str, None, "HOST", "has no effect")
    flags.add("--decoder-p2p-connector-port", str, None, "PORT", "has no effect")


def translate(values: dict[str, Any]) -> None:
    """Replace the old flags' values by our own. Raises ValueError with the reason."""
    kv_host, kv_port = values.pop("p2p_connector_host"), values.pop("p2p_connector_port")
    del values["decoder_p2p_connector_host"], values["decoder_p2p_connector_port"]
    needs = {
        "--p2p": ["offloading-p2p"] * values.pop("p2p"),
        "--p2p-connector-host": ["offloading", "offloading-p2p"] * (kv_host is not None),
        "--p2p-connector-port": ["offloading", "offloading-p2p"] * (kv_port is not None),
        "--telemetry-port": ["lmcache"] * (values["telemetry_port"] is not None),
    }
    for flag, connectors in needs.items():
        values["connector"] = values["connector"] or next(iter(connectors), None)
        if connectors and values["connector"] not in connectors:
            raise ValueError(f"{flag} is for {connectors[0]}, not for {values['connector']}")
    values["prefill"] = _engines("prefiller", values["prefill"], values)
    values["decode"] = _engines("decoder", values["decode"], values)
    if values["connector"] in ("offloading", "offloading-p2p"):
        kv_port = kv_port or _side_channel_port()
        values["prefill"] = [_with_kv(spec, kv_host, kv_port) for spec in values["prefill"]]


def _engines(role: str, named: list[EndpointSpec], values: dict[str, Any]) -> list[EndpointSpec]:
    hosts = values.pop(f"{role}_hosts") + values.pop(f"{role}_host")
    ports = values.pop(f"{role}_ports") + values.pop(f"{role}_port")
    number, dp_size = values.pop(f"num_{role}s"), values.pop(f"{role}_dp_size") or 1
    specs = list(named)
    if hosts or ports or number or (dp_size > 1 and not named):
        pairs = _pairs(role, hosts or [_DEFAULT_HOST], ports or [_DEFAULT_PORTS[role]], number)
        specs += [EndpointSpec(Address(host, port)) for host, port in pairs]
    return [
        spec if spec.dp_size > 1 else EndpointSpec(spec.address, dp_size, spec.kv_address)
        for spec in specs
    ]


def _pairs(
    role: str, hosts: list[str], ports: list[int], number: int | None
) -> list[tuple[str, int]]:
    if len(hosts) == len(ports) == 1:
        if (last := ports[0] + (number or 1) - 1) > 65535:
            raise ValueError(f"--num-{role}s {number} would end at port {last}")
        return [(hosts[0], port) for port in range(ports[0], last + 1)]
    if len(hosts) == 1 or len(ports) == 1:
        return [(host, port) for host in hosts for port in ports]
    if len(hosts) != len(ports):
        raise ValueError(f"{len(hosts)} {role} hosts do not pair up with {len(ports)} ports")
    return list(zip(hosts, ports, strict=True))


def _with_kv(spec: EndpointSpec, host: str | None, port: int) -> EndpointSpec:
    if spec.kv_address or (host is None and port == SIDE_CHANNEL_PORT):
        return spec
    return EndpointSpec(spec.address, spec.dp_size, Address(host or spec.address.host, port))


def _side_channel_port() -> int:
    try:
        return _port(os.environ.get(_PORT_VARIABLE) or str(SIDE_CHANNEL_PORT))
    except ValueError as error:
        raise ValueError(f"${_PORT_VARIABLE}: {error}") from None


def _port(text: str) -> int:
    if not (port := port_number(text)):
        raise ValueError("port 0 cannot be dialled")
    return port


def _dp_size(text: str) -> int:
    if (size := count(text)) > MAX_DP_SIZE:
        raise ValueError(f"{size} is over the limit of {MAX_DP_SIZE} ranks")
    return size
