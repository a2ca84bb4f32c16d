"""The options of `dp-proxy`."""

# ruff: noqa: RUF009 (these calls return dataclass fields, not shared default values)

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dp_proxy.step_sync.fillers import OVERLAP
from proxy_core.config import shared
from proxy_core.config.flags import Flags, program_parser
from proxy_core.config.help import ENGINE_ADDRESS_HELP, choices
from proxy_core.config.options import Derived, Group, options_of
from proxy_core.config.shared import FILES, HEALTH, LIMITS, LISTENING, LOGS, SECURITY, ProxySettings
from proxy_core.config.values import (
    count,
    entry_name,
    one_of,
    port_number,
    positive_seconds,
    reachable_address,
    reachable_port,
    seconds,
)
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.scheduling.simple import RANK_POLICIES
from registry.address import Address
from registry.messages import MAX_GROUP_NAME, MAX_GROUP_NODES

_DP_SIZE_WITHOUT_NAMED_RANKS = 2

_INTRODUCTION = f"""\
A DP proxy stands in front of the data-parallel ranks of one decode node. If
the ranks cannot step alone, it sends the empty ranks idle requests, which are
tiny completions that keep the whole DP group stepping.

Example:
  dp-proxy --host 0.0.0.0 --pd-proxy 10.0.0.1:30002 --rank 127.0.0.1:8200,dp=4

{ENGINE_ADDRESS_HELP}"""

_RANKS = Group("Add this node's ranks")
_PD_PROXIES = Group("Register with PD proxies")
_STEP_SYNC = Group("Keep the ranks in lockstep")
_NODES = Group("Run a DP group on several nodes")
_HELP_ORDER = (
    *(_RANKS, _PD_PROXIES, LISTENING, FILES, _STEP_SYNC, _NODES),
    *(SECURITY, LOGS, HEALTH, LIMITS),
)


def _filler_tokens(text: str) -> int:
    if (tokens := count(text)) < 2 * OVERLAP:
        raise ValueError(f"it must be at least {2 * OVERLAP}, since fillers overlap by {OVERLAP}")
    return tokens


def _group_name(text: str) -> str:
    if not (0 < len(name := text.strip()) <= MAX_GROUP_NAME and name.isprintable()):
        raise ValueError(f"a name has 1 to {MAX_GROUP_NAME} printable characters")
    return name


def _group_nodes(text: str) -> int:
    if (nodes := count(text)) > MAX_GROUP_NODES:
        raise ValueError(f"a group can have at most {MAX_GROUP_NODES} nodes")
    return nodes


@dataclass(frozen=True, kw_only=True)
class Settings(ProxySettings):
    """Everything that an operator can set on a DP proxy."""

    port: int = LISTENING.option(
        port_number, "10004", "PORT", "HTTP port that PD proxies and clients call"
    )
    register_port: int = LISTENING.option(
        port_number, "30006", "PORT", "ZeroMQ port on which ranks register"
    )
    notify_port: int = LISTENING.option(
        port_number, "30005", "PORT", "ZeroMQ port on which ranks announce their steps"
    )
    link_port: int = LISTENING.option(
        port_number,
        "0",
        "PORT",
        "port for the [ZeroMQ link](link.md), over which PD proxies send requests; 0 takes a free "
        "port",
    )

    pd_proxy: list[Address] = _PD_PROXIES.repeatable(
        reachable_port,
        "127.0.0.1:30002",
        "HOST:PORT",
        "a PD proxy to send heartbeats to, given by its host and its `--register-port`",
    )
    advertise: Address | None = _PD_PROXIES.option(
        reachable_address,
        Derived("`--host` and `--port`"),
        "ADDRESS",
        "HTTP address at which PD proxies can reach this proxy, as announced in its heartbeats",
    )
    deployment: str | None = _PD_PROXIES.option(
        entry_name,
        None,
        "NAME",
        "[deployment](fleet.md#deployments) to join at the PD proxies, if not `default`",
    )
    heartbeat: float = _PD_PROXIES.option(
        positive_seconds, "3", "SECONDS", "time between two heartbeats to a PD proxy"
    )

    independent: bool = _RANKS.switch(
        "the ranks [share no collective](lockstep.md#independent-ranks), so the node serves while "
        "any of them is up, and each fails and drains alone"
    )
    dp_size: int = _RANKS.option(
        count,
        Derived(f"the number of ranks that `--rank` names, or else {_DP_SIZE_WITHOUT_NAMED_RANKS}"),
        "N",
        "number of ranks on this node. Without `--independent`, the node serves only while all of "
        "them are up",
    )
    rank: list[EndpointSpec] = _RANKS.repeatable(
        EndpointSpec.parse, None, "ADDRESS", "address of a rank that does not register by itself"
    )
    policy: str = _RANKS.option(
        one_of(*RANK_POLICIES),
        "round-robin",
        "NAME",
        f"policy that picks a request's rank if no PD proxy has done so: {choices(RANK_POLICIES)}",
    )

    idle_after: float = _STEP_SYNC.option(
        seconds,
        "0.0005",
        "SECONDS",
        "how long an empty rank may lag behind the other ranks before it gets an idle request",
    )
    idle_mode: str = _STEP_SYNC.option(
        one_of("token", "hold", "off"),
        "token",
        "MODE",
        "[how empty ranks are kept stepping](lockstep.md#which-mode): `token` sends a one-token "
        "idle request for each step, `hold` keeps a long idle request running, and `off` sends "
        "nothing",
    )
    filler_tokens: int = _STEP_SYNC.option(
        _filler_tokens,
        "256",
        "N",
        "number of tokens that each long idle request asks for in `hold` mode; at least "
        f"{2 * OVERLAP}",
    )
    notifies_per_step: int = _STEP_SYNC.option(
        count,
        "1",
        "N",
        "how many times a rank announces each step, which is the rank's tensor-parallel size",
    )
    stuck_after: float = _STEP_SYNC.option(
        positive_seconds,
        "15",
        "SECONDS",
        "longest wait for a rank to join a step, after which the DP group stops serving",
    )

    group: str | None = _NODES.option(
        _group_name,
        None,
        "NAME",
        "name of a [DP group that spans nodes](lockstep.md#groups-across-nodes). Give all of the "
        "group's DP proxies the same name",
    )
    group_nodes: int = _NODES.option(
        _group_nodes, "1", "N", f"number of nodes in the DP group; at most {MAX_GROUP_NODES}"
    )
    group_port: int = _NODES.option(
        port_number,
        "0",
        "PORT",
        "port on which the DP group's other nodes reach this node; 0 takes a free port",
    )


def make_flags() -> Flags:
    usage = "[--pd-proxy HOST:PORT]... [--rank ADDRESS]... [FLAGS]"
    parser = program_parser("dp-proxy", usage, _INTRODUCTION)
    return Flags(parser, "LOCKSTEP_DP_", options_of(Settings), _HELP_ORDER)


def parse(argv: Sequence[str] | None) -> Settings:
    flags = make_flags()
    given = flags.read(flags.parser.parse_args(argv))
    try:
        return _resolve(given)
    except ValueError as error:
        flags.parser.error(str(error))


def _resolve(given: dict[str, Any]) -> Settings:
    """Fill in the derived defaults. Raises ValueError if the options contradict each other."""
    shared.resolve_proxy(given)
    shared.reject_repeats("--rank", given["rank"])
    named = sum(spec.dp_size for spec in given["rank"])
    given["dp_size"] = given["dp_size"] or named or _DP_SIZE_WITHOUT_NAMED_RANKS
    settings = Settings(**given)
    if named > settings.dp_size:
        raise ValueError(f"--rank names {named} ranks, but --dp-size is {settings.dp_size}")
    if settings.group_nodes > 1 and not settings.group:
        raise ValueError("--group-nodes needs --group, a name that only those nodes share")
    if settings.independent and settings.group:
        raise ValueError("--independent ranks share no collective, so they cannot have a --group")
    return settings
