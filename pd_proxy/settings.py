"""The flags of `pd-proxy`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pd_proxy import old_flags
from pd_proxy.connectors import CONNECTORS
from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES
from proxy_core.config.flags import Flags, ProxySettings, reject_repeats
from proxy_core.config.values import (
    amount,
    count,
    one_of,
    port_number,
    positive_seconds,
    seconds,
    share,
)
from proxy_core.endpoints.spec import EndpointSpec

QUEUE_TIMEOUT = 60
_DEFAULT_CONNECTOR = "nixl"
_DEFAULT_TELEMETRY_PORT = 5768


@dataclass(frozen=True)
class Settings(ProxySettings):
    prefill: list[EndpointSpec]
    decode: list[EndpointSpec]
    keyless_register_port: int | None
    link: str
    lease: float
    prefill_policy: str
    decode_policy: str
    connector: str
    decoder_first: bool
    telemetry_port: int
    max_local_prefill: int
    max_prefill_backlog: int
    max_per_prefiller: int
    max_per_rank: int
    queue_size: int
    queue_timeout: float
    prefill_timeout: float
    handoff_timeout: float | None
    first_token_timeout: float
    stall_timeout: float
    reply_timeout: float
    max_attempts: int
    retry_budget: float
    max_resumes: int
    eject_time: float
    outage_grace: float
    kv_lease: float | None


def make_flags() -> Flags:
    flags = Flags.of_program("pd-proxy", "LOCKSTEP_PD_", "The front door: prefill, then decode.")
    flags.add_shared(port=10001, register_port=30002)
    add = flags.add

    flags.begin_group("members")
    add("--prefill", EndpointSpec.parse, None, "ADDRESS", "a prefiller", repeatable=True)
    add("--decode", EndpointSpec.parse, None, "ADDRESS", "a decoder or DP proxy", repeatable=True)
    keyless = "with --cluster-key, a port for engines that cannot have it"
    add("--keyless-register-port", port_number, None, "PORT", keyless)
    add("--link", one_of("auto", "http"), "auto", "MODE", "auto, or http to never use ZeroMQ")
    add("--lease", positive_seconds, "15", "SECONDS", "how long a heartbeat keeps a member")
    for flag, table in (
        ("--prefill-policy", PREFILL_POLICIES),
        ("--decode-policy", DECODE_POLICIES),
    ):
        add(flag, one_of(*table), "round-robin", "NAME", f"one of: {', '.join(table)}")

    flags.begin_group("the hand-off")
    names = f"one of: {', '.join(CONNECTORS)} (default: {_DEFAULT_CONNECTOR})"
    add("--connector", one_of(*CONNECTORS), None, "NAME", names)
    flags.add_switch("--decoder-first", "open the decode leg before the prefill leg")
    reports = f"for LMCache's reports; implies lmcache (default: {_DEFAULT_TELEMETRY_PORT})"
    add("--telemetry-port", port_number, None, "PORT", reports)
    local = "prompts with no more uncached tokens skip the prefiller; 0 is off"
    add("--max-local-prefill", amount, "0", "TOKENS", local)
    backlog = "with that on, so does any prompt while more than N wait per prefiller"
    add("--max-prefill-backlog", amount, "8", "N", backlog)

    flags.begin_group("limits")
    add("--max-per-prefiller", amount, "0", "N", "prompts at once on a prefiller; 0 is no limit")
    add("--max-per-rank", amount, "0", "N", "requests at once on a decode rank; 0 is no limit")
    add("--queue-size", amount, "1024", "N", "how many requests may wait for room")
    add("--queue-timeout", positive_seconds, str(QUEUE_TIMEOUT), "SECONDS", "how long one may wait")
    add("--prefill-timeout", positive_seconds, "600", "SECONDS", "for a prefiller's reply")
    signal = "for LMCache's reports (default: 10) or a layerwise callback (default: 300)"
    add("--handoff-timeout", positive_seconds, None, "SECONDS", signal)
    add("--first-token-timeout", positive_seconds, "300", "SECONDS", "for a decoder's first token")
    add("--stall-timeout", positive_seconds, "120", "SECONDS", "for each further one")
    add("--reply-timeout", positive_seconds, "3600", "SECONDS", "for its reply, if not streamed")

    flags.begin_group("failures")
    add("--max-attempts", count, "3", "N", "tries for one request; 1 retries nothing that ran")
    add("--retry-budget", share, "0.2", "SHARE", "retries per request, where engines are alive")
    add("--max-resumes", amount, "5", "N", "times that a cut stream is continued; 0 is off")
    add("--eject-time", seconds, "10", "SECONDS", "a failing engine's first rest; 0 is off")
    grace = "how long accepted requests wait for a role that has no member"
    add("--outage-grace", seconds, "10", "SECONDS", grace)
    lease = "how long a prefiller keeps KV (default: the connector's own)"
    add("--kv-lease", positive_seconds, None, "SECONDS", lease)

    old_flags.add(flags)
    return flags


def parse(argv: Sequence[str] | None) -> Settings:
    flags = make_flags()
    values = flags.parse(argv)
    try:
        old_flags.translate(values)
    except ValueError as error:
        flags.parser.error(str(error))
    values["connector"] = values["connector"] or _DEFAULT_CONNECTOR
    if values["telemetry_port"] is None:
        values["telemetry_port"] = _DEFAULT_TELEMETRY_PORT
    settings = Settings(**values)
    reject_repeats(flags, "--prefill", settings.prefill)
    reject_repeats(flags, "--decode", settings.decode)
    if conflict := _conflict(settings):
        flags.parser.error(conflict)
    return settings


def _conflict(settings: Settings) -> str:
    name, connector = settings.connector, CONNECTORS[settings.connector]
    if settings.keyless_register_port is not None and not settings.cluster_key:
        return (
            "--keyless-register-port needs --cluster-key: without one, --register-port is keyless"
        )
    if settings.decoder_first and not connector.decoder_can_wait:
        return f"--decoder-first cannot work with {name}: its decoder needs a finished prefill"
    if settings.max_local_prefill and not connector.decoder_can_prefill:
        return f"--max-local-prefill is unsafe with {name}: its decoders cannot prefill"
    if connector.binds_decode_rank:
        for spec in (*settings.prefill, *settings.decode):
            if spec.dp_size > 1:
                return f"{name} cannot address the ranks behind the one port of {spec.address}"
    return ""
