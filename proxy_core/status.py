"""The schema of `GET /status`. The proxies build it, and the metrics and the CLI read it. No I/O.

Field names are the JSON keys, which stay the same from release to release. A field that is UNSET
is absent from the JSON, and one that is None is null.

A reader may be older or newer than the proxy that it asks. So unknown keys are ignored, a key that
a proxy may lack has a default, and states and roles are plain strings instead of enums.
"""

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from registry.refusals import Refusal

# What both proxies report.


class Percentiles(Struct):
    p50: float
    p99: float


class Phases(Struct):
    """The mean time to first token, split by where it was spent."""

    queue: float
    prefill: float
    hand_off: float  # all the rest, such as the KV transfer and the decoder's own queue


class Recent(Struct):
    """Figures for the last 10 s. The latencies cover only streams, and are None if none ended."""

    requests_per_second: float = 0
    errors_per_second: float = 0
    tokens_per_second: float = 0
    first_token_ms: Percentiles | None = None
    per_token_ms: Percentiles | None = None
    phases_ms: Phases | None = None  # always None on a DP proxy
    loop_lag_ms: float = 0  # the longest that a timer of the event loop was late


class PastFigures(Struct):
    """What the figures of `Recent` that the live page charts were, a short while ago."""

    seconds_ago: float
    requests_per_second: float
    tokens_per_second: float
    first_token_ms: Percentiles | None
    per_token_ms: Percentiles | None


class RankStatus(Struct, kw_only=True):
    """The state and load of one rank of a DP proxy."""

    address: str
    state: str
    reason: str = ""  # why it is in that state
    in_flight: int = 0  # open requests
    tokens: int = 0  # the context tokens of those requests
    # Every rank of a DP proxy has the next four keys. The members of a PD proxy have none of them.
    nearly_full: bool | UnsetType = UNSET  # its KV cache has little room left
    busy_steps: int | UnsetType = UNSET  # steps in which it had a client's request
    idle_steps: int | UnsetType = UNSET  # steps in which it had none
    idle_requests: int | UnsetType = UNSET  # requests sent to it only to make it step
    # The prompt tokens whose KV it has pulled, and those that it has computed, if it says.
    pulled_tokens: int | UnsetType = UNSET
    computed_tokens: int | UnsetType = UNSET

    @property
    def name(self) -> str:
        return self.address

    @property
    def is_up(self) -> bool:
        return self.state == "up"


class MemberStatus(RankStatus, kw_only=True):
    """An endpoint that the proxy sends requests to, or one rank of an engine with `dp=N`."""

    role: str = ""  # "prefill" or "decode" on a PD proxy, and "rank" on a DP proxy
    requests: int = 0  # all that this proxy has sent to it
    recent_ms: float | None = None  # a prefiller's time per prompt, or else the time per token
    source: str = ""  # "flag" if an operator named it, or else "registration"
    transport: str = "http"  # or "link"
    dp_rank: int | UnsetType = UNSET  # its number among the ranks that share the address
    kv_address: str | UnsetType = UNSET  # the side channel of its KV connector
    hand_offs: int | UnsetType = UNSET  # a prefiller's prompts whose KV a decoder may still need
    deployment: str | UnsetType = UNSET  # on a PD proxy
    revision: str | UnsetType = UNSET  # its label, or those of a DP proxy's ranks
    version: str | UnsetType = UNSET  # of vLLM
    group: str | UnsetType = UNSET  # the --group of a DP proxy
    independent: bool | UnsetType = UNSET  # it is a DP proxy whose ranks share no collective
    ranks: list[RankStatus] | UnsetType = UNSET  # as a DP proxy lists them in its heartbeat

    @property
    def name(self) -> str:
        return self.address if self.dp_rank is UNSET else f"{self.address}/{self.dp_rank}"


class KeyStatus(Struct):
    """One of the clients' keys, and its use since the proxy started."""

    tenant: str
    label: str
    requests: int = 0  # including those that were refused
    idle_seconds: float | None = None  # since the latest of them


class Status(Struct, kw_only=True):
    """The keys that both proxies report."""

    proxy: str = "pd"  # or "dp"
    serving: bool
    reason: str = ""  # why it is not serving
    in_flight: int = 0  # open requests
    buffered_bytes: int = 0  # the total size of their bodies
    members: list[MemberStatus]
    state_error: str = ""  # why a state file is out of date, if one is
    recent: Recent = field(default_factory=Recent)
    dropped_messages: dict[str, int] = {}  # unusable ZeroMQ messages, by what was wrong with them
    refused: list[Refusal] = []  # the hosts that its ports have refused in the last ten minutes
    keys: list[KeyStatus] = []

    def with_role(self, role: str) -> list[MemberStatus]:
        return [member for member in self.members if member.role == role]


# What only a PD proxy reports.


class Waiting(Struct):
    """The numbers of requests that are waiting now, by what they wait for."""

    prefiller: int = 0
    decoder: int = 0
    callback: int = 0  # a decoder's call to the request's callback URL
    report: int = 0  # LMCache's report that the KV is stored
    pause: int | UnsetType = UNSET  # the end of a pause, while there is one


class Recovery(Struct):
    """How often the proxy has dealt with each kind of failure since it started."""

    retries: int = 0
    resumes: int = 0  # broken streams that were continued on another decoder
    over_budget: int = 0  # retries that --retry-budget did not allow
    ejections: int = 0
    suspensions: int = 0  # streams that we have cut on purpose, to make room or to move them
    restarts: int = 0  # requests that had shown nothing, and gave way to a higher priority
    kv_released: int = 0  # hand-offs whose unused KV was freed early
    kv_stranded: int = 0  # hand-offs whose unused KV an engine may still keep
    kv_expired: int = 0  # attempts that were abandoned because the KV lease may have expired


class KeptOut(Struct):
    """The addresses that an operator has taken out of service, whether or not they are present."""

    drained: list[str] = []
    removed: list[str] = []
    turned_away: list[str] = []  # removed addresses that still send heartbeats


class Finding(Struct):
    """Something that is wrong with a deployment or with the front doors, or that may be."""

    level: str  # "fault" or "warning"
    kind: str  # a word for scripts and metrics; the docs list them
    member: str  # its address or a front door's name, or "" if no one of them is at fault
    problem: str
    cure: str


class OldestRequest(Struct):
    id: str  # empty if it is at another front door, since a client can choose it
    seconds: float
    phase: str  # "paused", "queue", "prefill", "hand_off" or "decode"
    door: str | UnsetType = UNSET  # the name of that other front door


class RouteResume(Struct):
    """Whether the streams of one route can be resumed, and so pre-empted and moved."""

    route: str
    can_resume: bool | None  # None until a request or a check has had the engines asked
    problem: str = ""
    cure: str = ""


class DeploymentStatus(Struct, kw_only=True):
    """One deployment. Its members are in the proxy's own list, under its name."""

    name: str
    connector: str = ""
    weight: float | None = None  # its share of a model that several serve
    serving: bool = False
    reason: str = ""  # why it is not serving
    paused: bool = False
    models: list[str] = []
    in_flight: int = 0
    oldest_request: OldestRequest | None = None
    findings: list[Finding] = []
    resume: list[RouteResume] = []
    local_prefills: dict[str, int] = {}
    waiting: Waiting = field(default_factory=Waiting)
    recovery: Recovery = field(default_factory=Recovery)


class ConfigStatus(Struct):
    """How the latest reload of the config file went."""

    reloads: int = 0  # that were applied
    error: str = ""  # why the latest was refused, if it was
    needs_restart: list[str] = []  # the keys whose new values are not in effect


class DeploymentCheck(Struct):
    """What `POST /check` has found out about one deployment."""

    name: str
    requests: int  # how many it sent
    kv_moved: int  # how many of those were seen to move their KV
    findings: list[Finding]
    resume: list[RouteResume] = []


class ModelUsage(Struct):
    """What one tenant has used of one model. It is also stored, so new fields need defaults."""

    model: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # these are among the prompt's
    completion_tokens: int = 0
    estimated_tokens: int = 0  # those of the prompt and the completion that no engine has counted
    is_cached_estimated: bool = False  # whether that applies to some request's cached tokens

    def add(
        self, prompt: int, cached: int, completion: int, estimated: int, is_cached_estimated: bool
    ) -> None:
        self.requests += 1
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.completion_tokens += completion
        self.estimated_tokens += estimated
        self.is_cached_estimated |= is_cached_estimated


class TenantStatus(Struct, kw_only=True):
    name: str
    priority: str = "normal"
    weight: float = 1
    in_flight: int = 0
    queued: int = 0  # those of its open requests that wait for a prefiller or a decoder
    suspended: int = 0  # those of the queued that are streams which have given way
    first_token_ms: Percentiles | None = None  # as in `Recent`
    limited: dict[str, int] = {}  # the requests that each of its limits has refused
    usage: list[ModelUsage] = []


class UsageLogStatus(Struct):
    """How the --usage-log is doing."""

    unwritten: int = 0  # lines that wait in memory
    dropped: int = 0
    error: str = ""  # why the latest write failed


class CheckReport(Struct):
    """The answer to `POST /check`."""

    ok: bool
    deployments: list[DeploymentCheck]


class DoorStatus(Struct, kw_only=True):
    """One of the front doors that act as one."""

    name: str
    id: str  # it is new at each start
    this: bool = False  # it is the one that has been asked
    workers: int = 1
    answered: int = 0  # the workers that the figures of this status include
    in_flight: int = 0
    requests_per_second: float = 0
    loop_lag_ms: float = 0
    draining: bool = False
    lost: bool = False  # it fell silent without a goodbye
    differs: list[str] = []  # the names of the settings in which it differs from this one


class StoreStatus(Struct):
    """The --shared-state, as this front door sees it."""

    url: str  # without a user or a password
    reachable: bool
    error: str = ""


class PdStatus(Status, kw_only=True):
    """The status of a PD proxy. Its counts are the sums over its deployments and all workers."""

    doors: list[DoorStatus] = []  # empty without --workers and --shared-state
    store: StoreStatus | None = None
    findings: list[Finding] = []  # about the front doors; each deployment has its own
    deployments: list[DeploymentStatus] = []  # without `default`, if only others have members
    tenants: list[TenantStatus] = []  # empty without `tenants`, --usage-log or --trace-file
    usage_log: UsageLogStatus | None = None
    config: ConfigStatus | None = None  # None without --config
    history: list[PastFigures] | UnsetType = UNSET  # only in /status?history, the oldest first
    oldest_request: OldestRequest | None = None
    paused: bool = False  # whether any deployment is
    connector: str = ""  # of the first deployment
    local_prefills: dict[str, int] = {}  # prompts that a decoder computed itself, by cause
    waiting: Waiting = field(default_factory=Waiting)
    recovery: Recovery = field(default_factory=Recovery)
    kv_leases: int = 0  # hand-offs whose KV has not yet been read or given up
    held_out: KeptOut = field(default_factory=KeptOut)
    members_turned_away: int = 0  # heartbeats refused for lack of room, or of the right key


# What only a DP proxy reports.


class PeerStatus(Struct):
    """Another node of the same DP group."""

    address: str
    fault: str = ""  # why its ranks cannot step, or that it does not hear every node
    draining: bool = False


class GroupStatus(Struct):
    """A DP group that spans several nodes."""

    name: str
    nodes: int  # how many it needs, this one included
    peers: list[PeerStatus] = []


class PdProxyConnection(Struct):
    """A PD proxy that this DP proxy sends heartbeats to."""

    address: str
    connected: bool = False


class StepSyncStatus(Struct):
    """What the DP proxy has done to keep its ranks stepping together."""

    mode: str = ""  # the --idle-mode
    steps_heard: int = 0
    steps_from_strangers: int = 0  # steps announced by an address that is not one of its ranks
    idle_requests: int = 0
    idle_requests_by_rank: dict[str, int] = {}
    fillers: int = 0  # the long idle requests of `hold` mode, which `idle_requests` includes
    idle_requests_forbidden: bool = False  # a PD proxy has forbidden idle requests
    idle_failures: int = 0
    stuck: bool = False  # a step has waited too long for a rank
    missing_ranks: list[str] = []  # the ranks that the step is waiting for


class DpStatus(Status, kw_only=True):
    proxy: str = "dp"
    independent: bool = False  # its ranks share no collective
    paused: bool = False  # an operator has paused its ranks
    dp_size: int = 0  # the number of ranks that the node needs
    group: GroupStatus | None = None
    pd_proxies: list[PdProxyConnection] = []
    step_sync: StepSyncStatus = field(default_factory=StepSyncStatus)


def decode_status(data: bytes) -> PdStatus | DpStatus:
    """Read the /status of either proxy. Raises ValueError if the data is not one."""
    if msgspec.json.decode(data, type=Status).proxy == "dp":
        return msgspec.json.decode(data, type=DpStatus)
    return msgspec.json.decode(data, type=PdStatus)
