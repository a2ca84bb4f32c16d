"""The flags of the example proxies that come with vLLM, vllm-ascend and LMCache.

They have no settings fields, because each is translated into the PD proxy's own options.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from pd_proxy.connectors.offloading import SIDE_CHANNEL_PORT
from proxy_core.config.options import Group, Kind, Option
from proxy_core.config.values import count, mistakes_in, port_number, yes_or_no
from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address, parse_host
from registry.messages import MAX_DP_SIZE

_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_PORTS = {"prefiller": 8100, "decoder": 8200}
_PORT_VARIABLE = "VLLM_P2P_SIDE_CHANNEL_PORT"

GROUP = Group("Keep using the flags of a vLLM, vllm-ascend or LMCache example proxy")


def _port(text: str) -> int:
    if not (port := port_number(text)):
        raise ValueError("port 0 cannot be dialled")
    return port


def _dp_size(text: str) -> int:
    if (size := count(text)) > MAX_DP_SIZE:
        raise ValueError(f"{size} is over the limit of {MAX_DP_SIZE} ranks")
    return size


def _single(convert: Callable[[str], Any], metavar: str, help: str) -> Option:
    return Option(GROUP, Kind.SINGLE, convert, None, metavar, help)


def _list(convert: Callable[[str], Any], metavar: str, help: str) -> Option:
    return Option(GROUP, Kind.LIST, convert, None, metavar, help)


def _options_for(role: str) -> dict[str, Option]:
    separated = "separated by spaces or commas"
    return {
        f"{role}_hosts": _list(parse_host, "HOST", f"hosts of the {role}s, {separated}"),
        f"{role}_ports": _list(_port, "PORT", f"ports of the {role}s, {separated}"),
        f"{role}_host": _list(parse_host, "HOST", f"the same as --{role}-hosts"),
        f"{role}_port": _list(_port, "PORT", f"the same as --{role}-ports"),
        f"num_{role}s": _single(
            count, "N", f"number of {role}s on consecutive ports, given one host and one port"
        ),
        f"{role}_dp_size": _single(
            _dp_size, "N", f"number of ranks behind each {role}'s port, like dp=N in an ADDRESS"
        ),
    }


MEMBERS = _options_for("prefiller") | _options_for("decoder")
OPTIONS = {
    **MEMBERS,
    "p2p_connector_host": _single(
        parse_host, "HOST", "host of the prefillers' KV side channel, for the offloading connectors"
    ),
    "p2p_connector_port": _single(
        _port, "PORT", "port of that side channel on rank 0; each later rank uses the next port"
    ),
    "p2p": Option(
        GROUP, Kind.SWITCH, yes_or_no, "no", "", "the same as --connector offloading-p2p"
    ),
    "decoder_p2p_connector_host": _single(str, "HOST", "accepted and ignored"),
    "decoder_p2p_connector_port": _single(str, "PORT", "accepted and ignored"),
}


def translate(values: dict[str, Any]) -> None:
    """Remove these flags from `values`, and set the options that they stand for.

    Raises ValueError with the reason.
    """
    kv_host, kv_port = values.pop("p2p_connector_host"), values.pop("p2p_connector_port")
    del values["decoder_p2p_connector_host"], values["decoder_p2p_connector_port"]
    # A flag that was given works only with these connectors, and implies the first of them.
    offloading = ["offloading", "offloading-p2p"]
    needs = (
        ("--p2p", values.pop("p2p"), ["offloading-p2p"]),
        ("--p2p-connector-host", kv_host is not None, offloading),
        ("--p2p-connector-port", kv_port is not None, offloading),
        ("--telemetry-port", values["telemetry_port"] is not None, ["lmcache"]),
    )
    for flag, is_given, connectors in needs:
        if not is_given:
            continue
        values["connector"] = values["connector"] or connectors[0]
        if values["connector"] not in connectors:
            raise ValueError(f"{flag} is for {connectors[0]}, not for {values['connector']}")
    values["prefill"] = _engines("prefiller", values["prefill"], values)
    values["decode"] = _engines("decoder", values["decode"], values)
    if values["connector"] in offloading:
        with mistakes_in(f"${_PORT_VARIABLE}"):
            kv_port = kv_port or _port(os.environ.get(_PORT_VARIABLE) or str(SIDE_CHANNEL_PORT))
        values["prefill"] = [_with_kv(spec, kv_host, kv_port) for spec in values["prefill"]]


def _engines(role: str, named: list[EndpointSpec], values: dict[str, Any]) -> list[EndpointSpec]:
    """The engines of one role: those in `named`, followed by those that the old flags name."""
    hosts = values.pop(f"{role}_hosts") + values.pop(f"{role}_host")
    ports = values.pop(f"{role}_ports") + values.pop(f"{role}_port")
    number, dp_size = values.pop(f"num_{role}s"), values.pop(f"{role}_dp_size") or 1
    specs = list(named)
    if hosts or ports or number or (dp_size > 1 and not named):
        pairs = _pairs(role, hosts or [_DEFAULT_HOST], ports or [_DEFAULT_PORTS[role]], number)
        specs += [EndpointSpec(Address(host, port)) for host, port in pairs]
    return [one if one.dp_size > 1 else dataclasses.replace(one, dp_size=dp_size) for one in specs]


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
    # The connector assumes the engine's own host and the usual port, so those need no `kv=`.
    if spec.kv_address or (host is None and port == SIDE_CHANNEL_PORT):
        return spec
    return dataclasses.replace(spec, kv_address=Address(host or spec.address.host, port))
