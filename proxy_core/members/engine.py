"""An engine is one HTTP address. It is one member, or one for each rank behind that address."""

from dataclasses import dataclass
from typing import Any

from proxy_core.link.client import LinkClient
from proxy_core.members.health import Health, State
from registry.address import Address
from registry.messages import Heartbeat

_MAX_RANKS = 4096


@dataclass(frozen=True, slots=True)
class EngineSpec:
    address: Address
    dp_size: int = 1
    kv_address: Address | None = None

    @classmethod
    def parse(cls, text: str) -> "EngineSpec":
        """Read `ADDRESS[,dp=N][,kv=HOST:PORT]`. Raises ValueError with the reason."""
        address, *options = text.split(",")
        dp_size, kv_address = 1, None
        for option in options:
            name, _, value = option.strip().partition("=")
            if name == "kv":
                kv_address = Address.parse(value)
            elif name != "dp":
                raise ValueError(
                    f"{option!r} is not dp=N or kv=HOST:PORT; for more engines, repeat the flag"
                )
            elif not value.isdecimal() or not 1 <= (dp_size := int(value)) <= _MAX_RANKS:
                raise ValueError(f"dp={value} is not a number of ranks from 1 to {_MAX_RANKS}")
        return cls(Address.parse(address), dp_size, kv_address)


class Engine:
    def __init__(self, role: str, spec: EngineSpec, named: bool) -> None:
        self.role = role
        self.address = spec.address
        self.kv_address = spec.kv_address
        self.label = f"{role} {spec.address}"
        self.named = named  # by a flag, as opposed to having registered
        self.health = Health()
        self.standby_reason = ""
        self.heartbeat: Heartbeat | None = None
        self.link: LinkClient | None = None
        self.models: list[dict[str, Any]] = []
        ranks = range(spec.dp_size) if spec.dp_size > 1 else [None]
        self.members = [Member(self, rank) for rank in ranks]

    @property
    def state(self) -> State:
        return State.STANDBY if self.standby_reason else self.health.state

    @property
    def ready_link(self) -> LinkClient | None:
        return self.link if self.link and self.link.ready else None

    @property
    def reason(self) -> str:
        return self.standby_reason or self.health.reason


@dataclass(eq=False, slots=True)
class Member:
    engine: Engine
    dp_rank: int | None
    in_flight: int = 0
    requests: int = 0

    def status(self) -> dict[str, Any]:
        engine = self.engine
        status: dict[str, Any] = {
            "address": str(engine.address),
            "role": engine.role,
            "state": engine.state.value,
            "reason": engine.reason,
            "in_flight": self.in_flight,
            "requests": self.requests,
            "source": "flag" if engine.named else "registration",
            "transport": "link" if engine.ready_link else "http",
        }
        if self.dp_rank is not None:
            status["dp_rank"] = self.dp_rank
        if engine.kv_address:
            status["kv_address"] = str(engine.kv_address)
        if engine.heartbeat and engine.heartbeat.ranks:
            status["ranks"] = [
                {"address": rank.address, "state": rank.state} for rank in engine.heartbeat.ranks
            ]
        return status
