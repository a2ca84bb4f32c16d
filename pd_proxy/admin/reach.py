"""Whether an operator's change can reach every front door, and saying how far it has got."""

import asyncio
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.parts import Call
from pd_proxy.fleet.fleet import Fleet
from proxy_core.errors import ProxyError
from registry import clock


class _Saved(Struct, frozen=True):
    why_not: str  # the callee's state file lacks the directives
    lost: list[str]  # a door that has started since they fell silent may never have heard of them


_SAVE = Call("admin.save", bool, _Saved)
_NO_ONE = "-"


def answer_the_others(fleet: Fleet) -> None:
    fleet.doors.answer(_SAVE, lambda *_: _save(fleet))


def why_cut_off(doors: Doors) -> str:
    why = doors.why_out_of_touch(clock.now()) or "the store is slow"
    return f"this front door cannot reach the others: {why}"


def refusal(doors: Doors) -> ProxyError:
    return ProxyError(503, f"nothing has changed, since {why_cut_off(doors)}")


async def check(doors: Doors) -> None:
    """Raises a 503 unless the store answers now. It may have frozen only a moment ago."""
    await doors.caught_up()
    is_cut_off = doors.why_out_of_touch(clock.now())
    if is_cut_off or not (await doors.ask(_SAVE, True, to=_NO_ONE)).is_complete:
        raise refusal(doors)


def doors_in_answer(doors: Doors, missing: Iterable[str] = ()) -> dict[str, Any]:
    """Return the names of the front doors that have applied a change, and of the rest."""
    if not doors.is_shared:
        return {}
    unreached = {*missing, *_lost(doors)}
    if doors.why_out_of_touch(clock.now()):
        unreached |= {one.door for one in doors.others if one.door_id != doors.me.door_id}
    reached = {one.door for one in (doors.me, *doors.others)} - unreached
    return {"doors": sorted(reached), "unreached": sorted(unreached)}


async def outcome(fleet: Fleet, *warnings: str) -> dict[str, Any]:
    """Wait until every live worker has the directives. Return the keys that say so in an answer."""
    doors = fleet.doors
    own, answers = await asyncio.gather(_save(fleet), doors.ask(_SAVE, True))
    workers = {doors.me: own} | answers.by_worker
    by_door = {one.door: "the worker that writes the state file is away" for one in workers}
    by_door |= {one.door: its.why_not for one, its in workers.items() if one.number == 0}
    unsaved = [
        why if at == doors.me.door else f"at {at}, {why}" for at, why in by_door.items() if why
    ]
    lost = [name for its in workers.values() for name in its.lost]
    keys = doors_in_answer(doors, [*lost, *(one.door for one in answers.silent)])
    notes = list(warnings)
    if unsaved:
        notes.append(f"this is in force, but is not saved: {'; '.join(unsaved)}")
    if not answers.is_complete:
        notes.append(f"the others apply this once they hear of it, but {why_cut_off(doors)}")
    elif names := ", ".join(keys.get("unreached", ())):
        notes.append(f"there is no word from {names}, where things may go on as before")
    return {"saved": not unsaved} | keys | ({"warning": "; ".join(notes)} if notes else {})


async def _save(fleet: Fleet) -> _Saved:
    return _Saved(await fleet.saved() if fleet.doors.me.number == 0 else "", _lost(fleet.doors))


def _lost(doors: Doors) -> list[str]:
    return sorted({one.door for one in doors.lost(clock.now())})
