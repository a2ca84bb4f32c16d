"""The faults that a chaos run injects into processes and into the network paths between them."""

import asyncio
import contextlib
import functools
import signal

from tests.chaos import changes, sglang
from tests.chaos.fleet import (
    CANARY,
    DECODE,
    DOORS,
    FRONT_DOOR,
    KV_LEASE,
    PREFILL,
    ROLES_OF_MEMBERS,
    SECOND,
)
from tests.chaos.limits import LIMITED, RESERVE
from tests.chaos.sglang import PLAIN, ROOM_DECODE, ROOMS
from tests.chaos.store import STORE, until_in_touch
from tests.support.rig import bearer
from tests.support.waiting import until

# A pause outlasts the KV lease, three unanswered probes, and ZeroMQ's timeout for a silent link.
PAUSE_SECONDS = 1.5 * KV_LEASE
# A long pause also outlasts the lease of a member's registration.
_LONG_PAUSE_SECONDS = 17
_GATHERING_SECONDS = 0.4
_ONE_OF_EACH_KIND = ("named prefiller", "registered prefiller", "lockstep group", "stock rank 0")
CONFIG, BOTH_ROLES = "config", "both roles"
# The roles of the targets that are neither a process nor a path.
_ROLES = {
    "settings": CONFIG,
    "broken file": CONFIG,
    "second deployment": SECOND,
    BOTH_ROLES: BOTH_ROLES,
    STORE: STORE,
    **dict.fromkeys(sglang.ROLES, BOTH_ROLES),
}
# The first door is spared until the last part of a run, so that a leak has time to show in it.
_SPARED, _MORTAL, _WITH_WORKERS = DOORS
_DECODERS = ("stock rank 0", "lockstep group")
_OF_A_WAY_TO_THE_STORE = ("cut off", "slow")
_OF_JOINED_DOORS = [
    *((kind, STORE) for kind in ("freeze", "empty", "restart", *_OF_A_WAY_TO_THE_STORE)),
    *(("cut off", name) for name in DOORS),
    ("slow", _MORTAL),
    *((kind, _WITH_WORKERS) for kind in ("kill worker", "freeze worker", "freeze supervisor")),
    *(("drain", name) for name in (_MORTAL, _WITH_WORKERS)),
    *((f"pause and {what}", BOTH_ROLES) for what in ("empty", "cut off", "freeze")),
]
OF_THE_SECOND = [
    ("unlist", "second deployment"),
    ("kill", "independent rank 0"),
    ("freeze", "independent rank 1"),
    ("kill", CANARY),
]
# Their processes and paths also have the faults that all others have.
_OF_SGLANG = [
    *(("move", name) for name in ("sglang decoder", "sglang node", "plain sglang 2")),
    *(("pause and load", name) for name in sglang.ROLES),
    ("pause, load and kill", ROOMS),
    *(("fail", name) for name in ("sglang decoder", "sglang ranks", "plain sglang 1")),
    *(("pause in place", name) for name in ("sglang prefiller", "sglang ranks", "plain sglang 2")),
    *(("freeze core", name) for name in ("sglang prefiller", "sglang decoder", "sglang ranks")),
]
_CUTTING = ("kill", "freeze", "freeze core", "partition", "half-open", "fail")
# A DP proxy gives up the link of a door that is frozen.
_FREEZING_A_DOOR = ("freeze", "freeze long", "freeze worker", "pause and freeze")


def finale(fleet):
    """The faults of a run's last part. Each door is killed, beside decoders that take no step."""
    return [
        *(("kill", door.part.name) for door in fleet.doors),
        *((kind, name) for name in _DECODERS for kind in ("pause", "freeze core", "read late")),
        ("freeze", "named prefiller"),
        ("reload", "settings"),
    ]


def all_faults(fleet):
    """List every fault as a pair of its kind and the name of its target."""
    parts = [name for name, part in fleet.parts.items() if part.role not in (SECOND, LIMITED)]
    faults = [("freeze", name) for name in parts] + [("freeze long", _SPARED)]
    faults += [("kill", name) for name in parts if name != _SPARED]
    faults += [("read late", name) for name in _DECODERS]
    faults += [("poison", "HTTP node"), ("poison", "node A")]
    faults += [("drain", name) for name in parts if "node" in name]
    faults += [("reload", "settings"), ("reload", "broken file"), *OF_THE_SECOND]
    faults += [("unlist", "named prefiller"), ("unlist", "HTTP node")]
    faults += [(kind, BOTH_ROLES) for kind in ("upgrade", "upgrade roughly", "pause")]
    faults += [("pause and kill", BOTH_ROLES)]
    faults += [(kind, name) for name in _ONE_OF_EACH_KIND for kind in ("pause", "freeze core")]
    faults += [("sleep", "named prefiller"), ("sleep", "stock rank 1")]
    faults += [("evict", "lockstep group"), ("evict", "stock rank 0")]
    faults += _OF_JOINED_DOORS if fleet.store else []
    faults += [("put back", RESERVE)] if fleet.has_limits else []
    faults += _OF_SGLANG if fleet.weights_of_sglang else []
    # The two nodes of the group are alike, so the paths to and from one of them will do.
    paths = [name for name in fleet.paths if "node B" not in name or name == "node B to node A"]
    faults += [("partition", name) for name in paths]
    # An original engine keeps its own connection for heartbeats, and no proxy can make it redial.
    return faults + [("half-open", name) for name in paths if not name.startswith("registered")]


def role_of(fleet, fault):
    if fault[0] in _OF_A_WAY_TO_THE_STORE:
        return STORE
    return _ROLES.get(fault[1]) or (fleet.parts | fleet.paths)[fault[1]].role


def is_of_sglang(fault):
    return "sglang" in fault[1]


def sglang_cut_by(fleet, fault):
    """List the SGLang deployments whose running streams the fault can cut."""
    role = role_of(fleet, fault)
    if role in (FRONT_DOOR, BOTH_ROLES):
        return [ROOMS] if fault[0] in _FREEZING_A_DOOR else []
    return {ROOM_DECODE: [ROOMS], PLAIN: [PLAIN]}.get(role, []) if fault[0] in _CUTTING else []


def roles_occupied_by(fleet, fault):
    """List the roles that can have no other fault meanwhile, always in the same order."""
    if fault[0] == "poison":
        return (FRONT_DOOR, DECODE)
    if (role := role_of(fleet, fault)) != BOTH_ROLES:
        return (role,)
    # A pause rules out resume, so not even a frozen front door may break a stream during one.
    members = sglang.ROLES.get(fault[1], (PREFILL, DECODE))
    return (STORE, FRONT_DOOR, *members) if "pause" in fault[0] else members


async def inflict(fleet, load, limits, rng, fault):
    """Inject a fault. Return once it is over and every member of its target's role is back."""
    match fault:
        case "reload", "settings":
            await changes.change_settings(fleet, rng)
        case "reload", "broken file":
            await changes.break_file(fleet, rng)
        case "unlist", "second deployment":
            await changes.unlist_second_deployment(fleet, load, rng)
        case "unlist", name:
            await changes.unlist(fleet, fleet.parts[name], rng)
        case "upgrade", "both roles":
            await changes.upgrade(fleet, rng)
        case "upgrade roughly", "both roles":
            await changes.upgrade_roughly(fleet, rng)
        case "pause", "both roles":
            await changes.pause(fleet)
        case "pause and kill", "both roles":
            await changes.pause(fleet, fleet.door_named(_MORTAL))
        case "pause and empty", "both roles":
            await changes.pause(fleet, fleet.door_named(_WITH_WORKERS), empties_store=True)
        case "pause and cut off", "both roles":
            async with fleet.store.without(door := rng.choice(fleet.doors), fleet.doors):
                await changes.change_weights(fleet, door)
        case "pause and freeze", "both roles":
            with _frozen((door := rng.choice(fleet.doors)).part.processes):
                await changes.change_weights(fleet, door)
            await until_in_touch(fleet.doors)
        case "pause and load", name:
            await changes.change_weights_of_sglang(fleet, name)
        case "pause, load and kill", name:
            await changes.change_weights_of_sglang(fleet, name, fleet.door_named(_MORTAL))
        case "move", name:
            await changes.move(fleet, fleet.parts[name])
        case "put back", _:
            await limits.use_reserve_briefly()
        case kind, "store":
            await fleet.store.harm(fleet.doors, rng, kind)
        case "cut off" | "slow" as kind, name:
            await fleet.store.harm_one(fleet, fleet.door_named(name), rng, kind)
        case "kill" | "drain" as kind, name if name in DOORS:
            await _restart_door(fleet, fleet.door_named(name), drains=kind == "drain")
        case "kill worker", name:
            await _kill_worker(fleet, fleet.door_named(name), rng)
        case "freeze worker", name:
            worker = rng.choice(fleet.door_named(name).workers)
            await _freeze([worker], rng.choice([1, 2]) * PAUSE_SECONDS)
        case "freeze supervisor", name:
            await _freeze(fleet.parts[name].processes[:1], PAUSE_SECONDS)
        case "poison", name:
            decoders = [fleet.client_of(fleet.parts[one]) for one in changes.ENGINES[name]]
            await _poison(fleet, fleet.door_named(_MORTAL), decoders)
        case kind, name:
            await _harm(fleet, kind, name)
    for role in roles_occupied_by(fleet, fault):
        if role in ROLES_OF_MEMBERS:
            await fleet.until_whole(role)


async def _restart_door(fleet, door, drains):
    async with fleet.config.lock:
        door.life.is_draining = drains
        await fleet.restart(door, await door.doom())
    await fleet.list_again(door)


async def _kill_worker(fleet, door, rng):
    """Its sibling must live on, and the supervisor must replace it."""

    async def is_replaced():
        [own] = [one for one in (await door.status())["doors"] if one["this"]]
        return own["answered"] == own["workers"] == len(door.workers) == 2

    victim, sibling = rng.sample(door.workers, 2)
    async with fleet.config.lock:
        await door.doom()
        victim.kill()
        await until(lambda: not victim.is_running())
        # A client may yet send on a connection whose end it has not noticed.
        await asyncio.sleep(_GATHERING_SECONDS)
        door.life.is_doomed = False
        await until(is_replaced, seconds=60, longest_delay=0.2)
    assert sibling in door.workers


async def _poison(fleet, door, decoders):
    """Have decoders read a door's KV late, and kill that door before it can tell anyone.

    Their prefix caches then have wrong KV, and the door's clients ask again.
    """

    async def waiting():
        return any([(await one.get("/sim/stats")).json["waiting"] for one in decoders])

    async with fleet.config.lock:
        for decoder in decoders:
            await _call(decoder, "POST", "/sim/faults", {"kind": "stuck"})
        # The policy may send these decoders nothing, and the fault then misses.
        with contextlib.suppress(AssertionError):
            await until(waiting, seconds=2)
        await asyncio.sleep(_GATHERING_SECONDS)
        last_counts = await door.doom()
        # A door that is running would abort the requests before the decoder reads their KV.
        door.part.service.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(PAUSE_SECONDS)
            for decoder in decoders:
                await _call(decoder, "DELETE", "/sim/faults")
            await asyncio.sleep(_GATHERING_SECONDS)
        finally:
            await fleet.restart(door, last_counts)
    await fleet.list_again(door)


async def _harm(fleet, kind, name):
    target = (fleet.parts | fleet.paths)[name]
    match kind:
        case "kill" | "drain":
            status = await fleet.stop(target, signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            assert kind == "kill" or status == 0, f"{name} drained, and exited with {status}"
            await fleet.start(target)
        case "freeze" | "freeze long":
            seconds = PAUSE_SECONDS if kind == "freeze" else _LONG_PAUSE_SECONDS
            await _freeze(target.processes, seconds)
        case "half-open" | "partition":
            await _break_path(target, kind)
        case _:
            await _upset_engine(fleet.client_of(target), kind)


async def _freeze(processes, seconds):
    with _frozen(processes):
        await asyncio.sleep(seconds)


@contextlib.contextmanager
def _frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


async def _break_path(path, kind):
    if kind == "half-open":
        await asyncio.gather(*(relay.silence_old_connections() for relay in path.relays))
        # The proxies notice this only later, and the effects must end before the role's next fault.
        await asyncio.sleep(2 * PAUSE_SECONDS)
        await until(
            lambda: not any(relay.has_waiting_clients() for relay in path.relays),
            seconds=60,
            longest_delay=1,
        )
        return
    for relay in path.relays:
        relay.set_cut(True)
    await asyncio.sleep(PAUSE_SECONDS)
    for relay in path.relays:
        relay.set_cut(False)


async def _call(engine, method, path, body=None):
    answer = await engine.ask(method, path, json=body, headers=bearer(sglang.KEY))
    assert answer.status in (200, 204), f"{path}: {answer.status} {answer.body}"


async def _upset_engine(client, kind):
    call = functools.partial(_call, client)
    if kind == "read late":
        await call("POST", "/sim/faults", {"kind": "late_read", "times": 2})
        await asyncio.sleep(PAUSE_SECONDS)
        await call("DELETE", "/sim/faults")
        return
    if kind == "evict":
        await call("POST", "/sim/faults", {"kind": "recomputed", "after_tokens": 3, "times": 2})
        return
    # A pause keeps the requests, because an aborted /v1/responses reply can look complete.
    begin, end = {
        "pause": (("POST", "/pause?mode=keep"), ("POST", "/resume")),
        "pause in place": (
            ("POST", "/pause_generation", {"mode": "in_place"}),
            ("POST", "/continue_generation", {}),
        ),
        "fail": (
            ("POST", "/sim/faults", {"kind": "error_event", "after_tokens": 6, "times": 2}),
            ("DELETE", "/sim/faults"),
        ),
        "sleep": (("POST", "/sleep?mode=keep"), ("POST", "/wake_up")),
        "freeze core": (("POST", "/sim/faults", {"kind": "stuck"}), ("DELETE", "/sim/faults")),
    }[kind]
    await call(*begin)
    await asyncio.sleep(PAUSE_SECONDS)
    await call(*end)
