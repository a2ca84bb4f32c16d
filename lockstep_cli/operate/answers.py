"""What a proxy's status and admin routes answer. Keys that an older one lacks have defaults."""

from msgspec import Struct, field


class Spread(Struct):
    p50: float
    p99: float


class Phases(Struct):
    queue: float
    prefill: float
    hand_off: float


class Recent(Struct):
    requests_per_second: float = 0
    errors_per_second: float = 0
    tokens_per_second: float = 0
    first_token_ms: Spread | None = None
    per_token_ms: Spread | None = None
    phases_ms: Phases | None = None
    loop_lag_ms: float = 0


class Rank(Struct):
    address: str
    state: str
    reason: str = ""
    dp_rank: int | None = None
    in_flight: int = 0
    tokens: int = 0
    nearly_full: bool = False
    busy_steps: int = 0
    idle_steps: int = 0

    @property
    def name(self) -> str:
        return self.address if self.dp_rank is None else f"{self.address}/{self.dp_rank}"

    @property
    def is_up(self) -> bool:
        return self.state == "up"


class Member(Rank):
    role: str = ""
    group: str = ""
    recent_ms: float | None = None
    ranks: list[Rank] = []


class Status(Struct):
    serving: bool
    members: list[Member]
    proxy: str = "pd"
    reason: str = ""
    in_flight: int = 0
    waiting: dict[str, int] = {}
    held_out: dict[str, list[str]] = {}
    recent: Recent = field(default_factory=Recent)

    def with_role(self, role: str) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def groups(self) -> list[list[Member]]:
        """The members whose ranks may step together. With no --group, those at one address."""
        groups: dict[tuple[str, str], list[Member]] = {}
        for member in self.with_role("decode"):
            key = ("group", member.group) if member.group else ("address", member.address)
            groups.setdefault(key, []).append(member)
        return [*groups.values()]


class Draining(Struct):
    empty: bool
    open_requests: int


class Done(Struct):
    message: str


class Refusal(Struct):
    error: Done
