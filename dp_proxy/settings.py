"""The flags of `dp-proxy`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from dp_proxy.step_sync.fillers import OVERLAP
from proxy_core.config import values as kinds
from proxy_core.config.flags import Flags, ProxySettings, reject_repeats
from proxy_core.config.values import one_of
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.scheduling.simple import RANK_POLICIES
from registry.address import Address
from registry.messages import MAX_GROUP_NAME, MAX_GROUP_NODES

_DP_SIZE_WITHOUT_NAMED_RANKS = 2


@dataclasses.dataclass(frozen=True)
class Settings(ProxySettings):
    notify_port: int
    link_port: int
    pd_proxy: list[Address]
    heartbeat: float
    state_dir: Path
    dp_size: int
    rank: list[EndpointSpec]
    policy: str
    idle_after: float
    idle_mode: str
    filler_tokens: int
    notifies_per_step: int
    stuck_after: float
    group: str | None
    group_nodes: int
    group_port: int


def make_flags() -> Flags:
    flags = Flags.of_program(
        "dp-proxy", "LOCKSTEP_DP_", "One decode node's ranks, kept in lockstep."
    )
    flags.add_shared(port=10004, register_port=30006)
    add = flags.add
    state_dir = os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "lockstep")
    add("--notify-port", kinds.port_number, "30005", "PORT", "port for step announcements")
    add("--link-port", kinds.port_number, "0", "PORT", "port for PD proxies' links; 0 is any")
    add(
        "--pd-proxy",
        kinds.reachable_address,
        "127.0.0.1:30002",
        "HOST:PORT",
        "a PD proxy's --register-port",
        repeatable=True,
    )
    add("--heartbeat", kinds.positive_seconds, "3", "SECONDS", "between heartbeats")
    add("--state-dir", _directory, state_dir, "DIR", "where registered ranks are remembered")
    add("--dp-size", kinds.count, None, "N", "ranks on this node (default: those named, else 2)")
    add(
        "--rank", EndpointSpec.parse, None, "ADDRESS", "one that does not register", repeatable=True
    )
    add(
        "--policy",
        one_of(*RANK_POLICIES),
        "round-robin",
        "NAME",
        f"one of: {', '.join(RANK_POLICIES)}",
    )
    add("--idle-after", kinds.seconds, "0.0005", "SECONDS", "how long an empty rank may lag")
    add("--idle-mode", one_of("token", "hold", "off"), "token", "MODE", "token, hold or off")
    add("--filler-tokens", _filler_tokens, "256", "N", "the length of hold mode's requests")
    add("--notifies-per-step", kinds.count, "1", "N", "the ranks' tensor-parallel size")
    add("--stuck-after", kinds.positive_seconds, "15", "SECONDS", "how long a rank may be missing")
    add("--group", _group_name, None, "NAME", "for nodes that share one collective")
    add("--group-nodes", _group_nodes, "1", "N", "how many nodes that group has")
    add("--group-port", kinds.port_number, "0", "PORT", "port for its other nodes; 0 is any")
    return flags


def parse(argv: Sequence[str] | None) -> Settings:
    flags = make_flags()
    settings = Settings(**flags.parse(argv))
    reject_repeats(flags, "--rank", settings.rank)
    named = sum(spec.dp_size for spec in settings.rank)
    dp_size = settings.dp_size or named or _DP_SIZE_WITHOUT_NAMED_RANKS
    if named > dp_size:
        flags.parser.error(f"--rank names {named} ranks, but --dp-size is {dp_size}")
    if settings.group_nodes > 1 and not settings.group:
        flags.parser.error("--group-nodes needs --group, a name that only those nodes share")
    return dataclasses.replace(settings, dp_size=dp_size)


def _filler_tokens(text: str) -> int:
    if (tokens := kinds.count(text)) < 2 * OVERLAP:
        raise ValueError(f"it must be at least {2 * OVERLAP}, since fillers overlap by {OVERLAP}")
    return tokens


def _group_name(text: str) -> str:
    if not (0 < len(name := text.strip()) <= MAX_GROUP_NAME and name.isprintable()):
        raise ValueError(f"a name has 1 to {MAX_GROUP_NAME} printable characters")
    return name


def _group_nodes(text: str) -> int:
    if (nodes := kinds.count(text)) > MAX_GROUP_NODES:
        raise ValueError(f"a group can have at most {MAX_GROUP_NODES} nodes")
    return nodes


def _directory(text: str) -> Path:
    return Path(os.path.expanduser(text))
