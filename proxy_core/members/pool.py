"""The engines of one role, and the books of what each is working on."""

from collections.abc import Callable, Sequence, Set
from typing import Self

from proxy_core.members.engine import Engine, EngineSpec, Member
from proxy_core.members.policies import Policy
from registry.address import Address

_REASONS_SHOWN = 3


class Reservation:
    """One request, counted against one member until released. Nothing else changes the counts."""

    __slots__ = ("_on_release", "member", "number")

    def __init__(self, member: Member, on_release: Callable[[], None]) -> None:
        self.member = member
        self._on_release: Callable[[], None] | None = on_release
        member.in_flight += 1
        member.requests += 1
        self.number = member.requests

    def release(self) -> None:
        if on_release := self._on_release:
            self._on_release = None
            self.member.in_flight -= 1
            on_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Pool:
    def __init__(self, role: str, policy: Policy) -> None:
        self.role = role
        self.engines: dict[Address, Engine] = {}
        self.on_release: Callable[[], None] = lambda: None
        self._policy = policy
        self._turns = 0

    def add(self, spec: EngineSpec, named: bool) -> Engine:
        engine = self.engines[spec.address] = Engine(self.role, spec, named)
        return engine

    def group_of(self, engine: Engine) -> list[Engine]:
        """It, and the nodes with which it shares a collective and so its fate."""
        if not (name := engine.group):
            return [engine]
        return [other for other in self.engines.values() if other.group == name]

    def serving(self, model: str = "", avoid: Set[Engine] = frozenset()) -> list[Member]:
        """Those to avoid, and then the ejected, are used only when there are no others."""
        engines = [e for e in self.engines.values() if e.can_serve and e.serves(model)]
        if avoid:
            engines = [engine for engine in engines if engine not in avoid] or engines
        engines = [engine for engine in engines if not engine.ejected_reason] or engines
        return [member for engine in engines for member in engine.members]

    def why_empty(self, model: str = "") -> str:
        """Why no member can take a request for the model, or "" if one can."""
        if any(e.can_serve and e.serves(model) for e in self.engines.values()):
            return ""
        if not self.engines:
            return f"no {self.role} engine has registered or been named"
        wanted = f" the model {model!r:.200}" if model else ""
        return f"no {self.role} engine is serving{wanted} ({self.absences(model) or 'none has it'})"

    def absences(self, model: str = "") -> str:
        absent = [e for e in self.engines.values() if not e.can_serve and e.serves(model)]
        reasons = [f"{e.address} is {e.state}: {e.reason}" for e in absent[:_REASONS_SHOWN]]
        if len(absent) > _REASONS_SHOWN:
            reasons.append(f"and {len(absent) - _REASONS_SHOWN} more")
        return "; ".join(reasons)

    def reserve(self, candidates: Sequence[Member]) -> Reservation:
        """Pick one of the candidates, of which there must be some."""
        member = self._policy.pick(candidates)
        self._turns += 1
        member.last_turn = self._turns
        return Reservation(member, self.on_release)
