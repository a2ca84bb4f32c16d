"""The record of a pause, which outlasts a restart. gate.py has the rules."""

from collections.abc import Mapping

from msgspec import Struct

from proxy_core.family.pause_query import WAIT
from registry.address import Address


class Pause(Struct, frozen=True):
    """What the next process must know of a pause, to keep it up and to end it."""

    mode: str = WAIT
    hold_only: bool = False  # another front door tells the engines
    is_complete: bool = False  # /pause has succeeded
    members: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()  # those of the members that are known not to be DP proxies
    models: tuple[str, ...] = ()

    def addresses(self) -> set[Address]:
        return set(map(Address.parse, self.members))

    def after(self, earlier: "Pause | None") -> "Pause":
        """The members that an earlier pause has told must still be resumed."""
        if not earlier:
            return self
        return Pause(
            self.mode,
            self.hold_only,
            self.is_complete,
            tuple(sorted({*self.members, *earlier.members})),
            tuple(sorted({*self.engines, *earlier.engines})),
            tuple(sorted({*self.models, *earlier.models})),
        )

    def in_words(self) -> str:
        how = f"mode={self.mode}" + (" and hold_only" if self.hold_only else "")
        words = f"paused with {how}, so requests are held until POST /resume"
        if self.is_complete:
            return words
        return f"{words} (the pause had not finished: repeat /pause before you change the weights)"


def sharing_members(name: str, pauses: Mapping[str, Pause]) -> set[str]:
    """Return that deployment, and all that a chain of shared members joins to it."""
    names, members = {name}, set(pauses[name].members)
    while more := {n for n in pauses.keys() - names if not members.isdisjoint(pauses[n].members)}:
        names |= more
        members.update(*(pauses[one].members for one in more))
    return names
