"""The flags of `pd-proxy`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pd_proxy.connectors import CONNECTORS
from proxy_core.members.engine import EngineSpec
from proxy_core.members.policies import POLICIES
from proxy_core.serving.flags import Flags, ProxySettings, one_of, positive_seconds, reject_repeats


@dataclass(frozen=True)
class Settings(ProxySettings):
    prefill: list[EngineSpec]
    decode: list[EngineSpec]
    connector: str
    link: str
    lease: float
    prefill_policy: str
    decode_policy: str


def make_flags() -> Flags:
    flags = Flags("pd-proxy", "LOCKSTEP_PD_", "The front door: prefill, then decode.")
    flags.add_shared(port=10001, register_port=30002)
    add = flags.add
    add("--prefill", EngineSpec.parse, None, "ADDRESS", "a prefiller", repeatable=True)
    add("--decode", EngineSpec.parse, None, "ADDRESS", "a decoder or DP proxy", repeatable=True)
    add("--connector", one_of(*CONNECTORS), "nixl", "NAME", f"one of: {', '.join(CONNECTORS)}")
    add("--link", one_of("auto", "http"), "auto", "MODE", "auto, or http to never use ZeroMQ")
    add("--lease", positive_seconds, "15", "SECONDS", "how long a heartbeat keeps a member")
    add("--prefill-policy", one_of(*POLICIES), "round-robin", "NAME", "how to pick a prefiller")
    add("--decode-policy", one_of(*POLICIES), "round-robin", "NAME", "how to pick a decoder")
    return flags


def parse(argv: Sequence[str] | None) -> Settings:
    flags = make_flags()
    settings = flags.parse(argv, Settings)
    reject_repeats(flags, "--prefill", settings.prefill)
    reject_repeats(flags, "--decode", settings.decode)
    return settings
