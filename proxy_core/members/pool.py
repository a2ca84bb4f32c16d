"""The engines of one role, and the books of what each is working on."""

from collections.abc import Iterator
from contextlib import contextmanager

from proxy_core.errors import ProxyError
from proxy_core.members.engine import Engine, EngineSpec, Member
from proxy_core.members.health import State
from proxy_core.members.policies import Policy
from registry.address import Address

_REASONS_SHOWN = 3


class Pool:
    def __init__(self, role: str, policy: Policy) -> None:
        self.role = role
        self.engines: dict[Address, Engine] = {}
        self._policy = policy

    def add(self, spec: EngineSpec, named: bool) -> Engine:
        engine = self.engines[spec.address] = Engine(self.role, spec, named)
        return engine

    def serving(self) -> list[Member]:
        return [
            member
            for engine in self.engines.values()
            if engine.state is State.UP
            for member in engine.members
        ]

    def why_empty(self) -> str:
        """Why no member can take a request, or "" if one can."""
        if any(engine.state is State.UP for engine in self.engines.values()):
            return ""
        if not self.engines:
            return f"no {self.role} engine has registered or been named"
        return f"no {self.role} engine is serving ({self.absences()})"

    def absences(self) -> str:
        absent = [engine for engine in self.engines.values() if engine.state is not State.UP]
        reasons = [f"{e.address} is {e.state}: {e.reason}" for e in absent[:_REASONS_SHOWN]]
        if len(absent) > _REASONS_SHOWN:
            reasons.append(f"and {len(absent) - _REASONS_SHOWN} more")
        return "; ".join(reasons)

    @contextmanager
    def reserve(self) -> Iterator[Member]:
        """Pick a member, and count a request against it. Nothing else changes the counts."""
        if not (candidates := self.serving()):
            raise ProxyError(503, self.why_empty())
        member = self._policy.pick(candidates)
        member.in_flight += 1
        member.requests += 1
        try:
            yield member
        finally:
            member.in_flight -= 1
