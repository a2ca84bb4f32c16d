"""The options of `pd-proxy`."""

# ruff: noqa: RUF009 (these calls return dataclass fields, not shared default values)

import math
from dataclasses import dataclass, field
from pathlib import Path

from pd_proxy.config import old_flags
from pd_proxy.connectors import CONNECTORS
from pd_proxy.doors.messages import MOST_WORKERS
from pd_proxy.scheduling.policies import DECODE_POLICIES, POLICIES, PREFILL_POLICIES
from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.flags import Flags, program_parser
from proxy_core.config.help import ENGINE_ADDRESS_HELP, choices
from proxy_core.config.options import Derived, Group, options_of
from proxy_core.config.shared import FILES, HEALTH, LIMITS, LISTENING, LOGS, SECURITY, ProxySettings
from proxy_core.config.values import (
    amount,
    count,
    local_path,
    model_alias,
    one_of,
    origin,
    port_number,
    positive_seconds,
    reachable_port,
    seconds,
    share,
)
from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address

QUEUE_TIMEOUT = 60
DEFAULT_CONNECTOR = "nixl"
DEFAULT_TELEMETRY_PORT = 5768

_INTRODUCTION = f"""\
The PD proxy is the front door of a cluster. It sends each request to a
prefiller, and then to a decoder, which takes over the prefiller's KV.

Example:
  pd-proxy --prefill 10.0.0.2:8100 --decode 10.0.0.3:8200

Engines and DP proxies that send heartbeats register themselves, so you do not
have to name them.

{ENGINE_ADDRESS_HELP}"""

_ENGINES = Group("Add prefillers and decoders")
_MODELS = Group("Choose the model names that clients may use")
_HAND_OFF = Group("Hand KV from prefiller to decoder")
_ROUTING = Group("Choose an engine for each request")
_OVERLOAD = Group("Queue requests under load")
DEADLINES = Group("Set deadlines for engines")
_FAILURES = Group("Recover from failures")
_DOORS = Group("Use several cores or machines")
_HELP_ORDER = (
    *(FILES, _ENGINES, LISTENING, _HAND_OFF, _ROUTING, _MODELS, SECURITY, LOGS, _DOORS),
    *(_OVERLOAD, DEADLINES, _FAILURES, HEALTH, LIMITS, old_flags.GROUP),
)
_STORE_SCHEMES = "valkey://", "valkeys://", "redis://", "rediss://", "unix://"


def _worker_count(text: str) -> int:
    if (workers := count(text)) > MOST_WORKERS:
        raise ValueError(f"it can be {MOST_WORKERS} at most")
    return workers


def _store_url(text: str) -> str:
    if not (url := text.strip()).startswith(_STORE_SCHEMES):
        raise ValueError(f"the URL must begin with one of {', '.join(_STORE_SCHEMES)}")
    return url


@dataclass(frozen=True, kw_only=True)
class Settings(ProxySettings):
    config: Path | None = FILES.option(
        local_path,
        None,
        "FILE",
        "[YAML file](fleet.md#the-config-file) that holds any of these flags, and can describe "
        "several deployments. SIGHUP or `POST /reload` applies its changes",
        guards_access=True,
    )
    workers: int = _DOORS.option(
        _worker_count,
        "1",
        "N",
        "number of processes that serve the ports, and [act as one](front-doors.md). Each can use "
        "one core",
    )
    shared_state: str | None = _DOORS.option(
        _store_url,
        None,
        "URL",
        "Valkey or Redis server through which PD proxies with one `--cluster-key` "
        "[act as one](front-doors.md), such as `valkey://:PASSWORD@10.0.0.9:6379`",
        secret=True,
        guards_access=True,
    )
    drain_delay: float = LIMITS.option(
        seconds,
        "0",
        "SECONDS",
        "how long the port stays open after SIGTERM, while `/health` answers 503, so that a "
        "[load balancer](front-doors.md#behind-a-load-balancer) can notice. It counts towards "
        "`--drain-timeout`",
    )
    usage_log: Path | None = FILES.option(
        local_path,
        None,
        "FILE",
        "file to which each request's [tenant and tokens](tenants.md#usage) are appended, as a "
        "line of JSON",
    )
    trace_file: Path | None = FILES.option(
        local_path,
        None,
        "FILE",
        "file to which each request's times, lengths and salted hashes are appended, for "
        "[`lockstep replay`](replay.md#record-your-own-traffic). It gets no text",
    )
    # Only the config file can set these.
    tenants: dict[str, TenantSettings] = field(default_factory=dict, repr=False)
    alias: list[tuple[str, str]] = _MODELS.repeatable(
        model_alias,
        None,
        "NAME=MODEL",
        "[another name](fleet.md#model-names) for a model. NAME may be a glob, such as `claude-*`",
    )
    any_model: bool = _MODELS.switch(
        "leave unknown model names to the engines, for adapters that load on demand"
    )
    weight: float | None = _MODELS.option(
        share,
        None,
        "NUMBER",
        "a deployment's [share of a model](fleet.md#deployments-that-share-a-model) that several "
        "serve. Without weights, the first goes first",
    )
    allowed_origins: list[str] = SECURITY.repeatable(
        origin,
        None,
        "ORIGIN",
        "[origin](security.md#web-pages) whose web pages may call the API routes, such as "
        "`https://chat.example.com`, or `*` for any",
    )

    port: int = LISTENING.option(port_number, "10001", "PORT", "HTTP port that clients call")
    register_port: int = LISTENING.option(
        port_number,
        "30002",
        "PORT",
        "ZeroMQ port on which prefillers, decoders and DP proxies register by sending heartbeats",
    )
    advertise: Address | None = LISTENING.option(
        reachable_port,
        Derived("`--host` and `--port`"),
        "ADDRESS",
        "HTTP address at which `ascend-layerwise` decoders call this proxy back",
    )
    sse_keep_alive_interval: float = LISTENING.option(
        seconds,
        "0",
        "SECONDS",
        "a stream that has been silent for this long gets its 200 head and a "
        "[keep-alive comment](failures.md#keep-alive-comments); 0 turns this off",
    )

    prefill: list[EndpointSpec] = _ENGINES.repeatable(
        EndpointSpec.parse,
        None,
        "ADDRESS",
        "address of a prefiller that does not register by itself",
    )
    decode: list[EndpointSpec] = _ENGINES.repeatable(
        EndpointSpec.parse,
        None,
        "ADDRESS",
        "address of a decoder or a DP proxy that does not register by itself",
    )
    keyless_register_port: int | None = LISTENING.option(
        port_number,
        None,
        "PORT",
        "second port for heartbeats, for engines that cannot use the cluster key. This flag needs "
        "`--cluster-key`",
    )
    link: str = _ENGINES.option(
        one_of("auto", "http"),
        "auto",
        "MODE",
        "how requests reach a DP proxy: `auto` uses the [ZeroMQ link](link.md) if the DP proxy "
        "offers one, and `http` always uses HTTP",
    )
    lease: float = _ENGINES.option(
        positive_seconds,
        "15",
        "SECONDS",
        "how long a registered engine or DP proxy stays in the cluster after its last heartbeat",
    )

    prefill_policy: str = _ROUTING.option(
        one_of(*PREFILL_POLICIES),
        "round-robin",
        "NAME",
        f"[policy](routing.md#which-policy) that picks the prefiller: {choices(PREFILL_POLICIES)}",
    )
    decode_policy: str = _ROUTING.option(
        one_of(*POLICIES),
        Derived("round-robin"),  # --prefill-policy can imply another
        "NAME",
        f"[policy](routing.md#which-policy) that picks the decoder: {choices(DECODE_POLICIES)}. "
        "With `--connector none`, it can also be `prefix`",
    )

    connector: str = _HAND_OFF.option(
        one_of(*CONNECTORS),
        Derived(DEFAULT_CONNECTOR),  # other flags can imply another connector
        "NAME",
        f"[KV connector](connectors.md) that the engines use: {choices(CONNECTORS)}",
    )
    decoder_first: bool = _HAND_OFF.switch(
        "send the decode request before the prefill request, without waiting for the prefill. "
        "This is for the offloading connectors"
    )
    prefill_fallback: bool = _HAND_OFF.switch(
        "while no prefiller is up, [the decoders prefill](fleet.md#keep-serving-without-prefillers)"
        ", if the connector allows it"
    )
    tokenize_once_from: int = _HAND_OFF.option(
        amount,
        "8000",
        "TOKENS",
        "for a prompt of at least about this many tokens, the decoder is "
        "[given the prefiller's token ids](routing.md#tokenize-once); 0 turns this off",
    )
    telemetry_port: int = _HAND_OFF.option(
        port_number,
        Derived(str(DEFAULT_TELEMETRY_PORT)),  # only a port that was given implies lmcache
        "PORT",
        "HTTP port on which LMCache reports that it has stored KV. Setting the port implies "
        "`--connector lmcache`",
    )

    max_local_prefill: int = _ROUTING.option(
        amount,
        "0",
        "TOKENS",
        "a prompt with at most this many uncached tokens "
        "[skips the prefiller](routing.md#conditional-disaggregation), and the decoder computes "
        "it; 0 turns this off",
    )
    max_prefill_backlog: int = _ROUTING.option(
        amount,
        "8",
        "N",
        "with `--max-local-prefill`, prompts of any length skip the prefiller while more than N "
        "prompts are waiting per prefiller",
    )

    max_per_prefiller: int = _OVERLOAD.option(
        amount,
        "0",
        "N",
        "maximum number of prompts on one prefiller at once; 0 means no limit. Further prompts "
        "[wait in a queue](routing.md#the-prefill-queue)",
    )
    max_per_rank: int = _OVERLOAD.option(
        amount,
        "0",
        "N",
        "maximum number of sequences on one decode rank at once; 0 means no limit. Further "
        "requests [wait in a queue](failures.md#overload)",
    )
    preempt: bool = _OVERLOAD.switch(
        "for a request that would wait, [suspend a stream](tenants.md#pre-emption) of a lower "
        "priority, or one whose client has stopped reading"
    )
    queue_size: int = _OVERLOAD.option(
        amount,
        "1024",
        "N",
        "maximum number of requests in each queue. One queue holds requests that wait for a "
        "prefiller, and the other holds requests that wait for a decoder",
    )
    queue_timeout: float = _OVERLOAD.option(
        positive_seconds,
        str(QUEUE_TIMEOUT),
        "SECONDS",
        "longest time that a request may wait in a queue",
    )

    prefill_timeout: float = DEADLINES.option(
        positive_seconds, "600", "SECONDS", "longest wait for a prefiller's reply"
    )
    handoff_timeout: float | None = DEADLINES.option(
        positive_seconds,
        Derived("10 with `lmcache`, 300 with `ascend-layerwise`"),
        "SECONDS",
        "longest wait for LMCache to report that it has stored the KV, or for an "
        "`ascend-layerwise` decoder to call back",
    )
    first_token_timeout: float = DEADLINES.option(
        positive_seconds,
        "300",
        "SECONDS",
        "longest wait for the first token of a stream, from the end of the prefill",
    )
    stall_timeout: float = DEADLINES.option(
        positive_seconds, "120", "SECONDS", "longest wait between two tokens of a stream"
    )
    reply_timeout: float = DEADLINES.option(
        positive_seconds,
        "3600",
        "SECONDS",
        "longest wait for a reply that is not streamed, from the end of the prefill. It also "
        "limits the silence of a stream whose output a parser holds back",
    )

    max_attempts: int = _FAILURES.option(
        count,
        "3",
        "N",
        "maximum number of attempts for one request. With 1, a request that an engine has run is "
        "never retried",
    )
    retry_budget: float = _FAILURES.option(
        share,
        "0.2",
        "SHARE",
        "average number of [retries](failures.md#retries) allowed per request, after errors from "
        "engines that are still alive",
    )
    max_resumes: int = _FAILURES.option(
        amount,
        "5",
        "N",
        "maximum number of times that a broken stream is [resumed](failures.md#resume) on another "
        "decoder; 0 turns resume off",
    )
    hold_tool_calls: bool = _FAILURES.switch(
        "send a chat's tool calls to the client only when they are whole, so that a stream which "
        "breaks inside a call can be [resumed](failures.md#inside-a-tool-call) on any engine"
    )
    eject_time: float = _FAILURES.option(
        seconds,
        "10",
        "SECONDS",
        "how long an engine that keeps failing requests is "
        "[taken out of service](failures.md#outlier-ejection) the first time; 0 turns this off",
    )
    outage_grace: float = _FAILURES.option(
        seconds,
        "10",
        "SECONDS",
        "how long requests that were already accepted [wait](failures.md#short-outages) for an "
        "engine to return when all prefillers or all decoders are down",
    )
    kv_lease: float | None = _HAND_OFF.option(
        positive_seconds,
        Derived("[the connector's own lease](failures.md#kv-leases)"),
        "SECONDS",
        "how long the proxy assumes that a prefiller keeps a request's KV. This must not be "
        "longer than the engines' own setting",
    )

    @property
    def clients_need_key(self) -> bool:
        return bool(self.api_key or self.tenants)

    @property
    def queue_places(self) -> int:
        """One worker's part of --queue-size."""
        return math.ceil(self.queue_size / self.workers)

    def admission_limits(self) -> tuple[int, int, float, dict[str, str] | None]:
        largest, total, timeout, tenants = super().admission_limits()
        return largest, max(total // self.workers, largest), timeout, tenants

    def tenants_by_key(self) -> dict[str, str]:
        of_tenants = {key: name for name, one in self.tenants.items() for key in one.keys}
        return super().tenants_by_key() | of_tenants


OPTIONS = options_of(Settings) | old_flags.OPTIONS
_DEPLOYMENT_GROUPS = (_ENGINES, _MODELS, _HAND_OFF, _ROUTING, _OVERLOAD, DEADLINES, _FAILURES)
# The options that each deployment may set for itself.
PER_DEPLOYMENT = {
    name for name, it in OPTIONS.items() if it.group in (*_DEPLOYMENT_GROUPS, old_flags.GROUP)
} - {"link", "lease", "telemetry_port"} | {"engine_api_key", "sse_keep_alive_interval"}
# Those of the others that a reload applies.
RELOADABLE = {
    *("api_key", "admin_key", "metrics_key", "allowed_origins", "log_level", "drain_timeout"),
    *("max_body_size", "max_buffered_size", "request_timeout"),
}


def make_flags() -> Flags:
    usage = "[--prefill ADDRESS]... [--decode ADDRESS]... [--config FILE] [FLAGS]"
    parser = program_parser("pd-proxy", usage, _INTRODUCTION)
    return Flags(parser, "LOCKSTEP_PD_", OPTIONS, _HELP_ORDER)
