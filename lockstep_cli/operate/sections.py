"""Splits a status into the sets of members that can be compared with each other. No I/O."""

from dataclasses import dataclass
from functools import cached_property

from proxy_core.status import DeploymentStatus, DpStatus, MemberStatus, PdStatus, RankStatus

_DEFAULT = "default"


@dataclass(frozen=True)
class Section:
    """One deployment of a PD proxy, or the ranks of a DP proxy."""

    deployment: DeploymentStatus
    members: list[MemberStatus]
    is_named: bool = False  # a lone `default` needs no heading
    has_independent_ranks: bool = False  # only on a DP proxy, whose members are its ranks

    def with_role(self, role: str) -> list[MemberStatus]:
        return [member for member in self.members if member.role == role]

    def is_paused(self, rank: RankStatus) -> bool:
        """Tell one that only waits for the end of the pause from one that has died during it."""
        return self.deployment.paused and not rank.is_up and "paused" in rank.reason

    @cached_property
    def at_fault(self) -> set[str]:
        """The addresses that a fault names."""
        return {one.member for one in self.deployment.findings if one.level == "fault"}

    @cached_property
    def builds(self) -> dict[str, str]:
        """Map each address to words for what it runs, as far as the members differ in that."""
        revisions_differ = _differ({m.revision or "" for m in self.members})
        versions_differ = _differ({m.version for m in self.members if m.version})
        words = {}
        for member in self.members:
            parts = [f"vLLM {member.version}"] if versions_differ and member.version else []
            if revisions_differ:
                parts.append(f"revision {member.revision}" if member.revision else "no revision")
            words[member.address] = ", ".join(parts)
        return words


def sections_of(status: PdStatus | DpStatus) -> list[Section]:
    if isinstance(status, DpStatus):
        node = DeploymentStatus(name=_DEFAULT, paused=status.paused)
        return [Section(node, status.members, has_independent_ranks=status.independent)]
    is_named = [one.name for one in status.deployments] != [_DEFAULT]
    return [
        Section(one, [m for m in status.members if m.deployment == one.name], is_named)
        for one in status.deployments
    ]


def _differ(values: set[str]) -> bool:
    # A DP proxy whose own ranks differ lists all their values in one string.
    return len(values) > 1 or any(", " in value for value in values)
