"""What an operator does to a running fleet: reloads, a rolling upgrade, a pause and new weights."""

import asyncio
import signal

from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES
from tests.chaos import sglang
from tests.chaos.config_file import as_yaml
from tests.chaos.fleet import CANARY, DECODE, PREFILL, SECOND
from tests.support.waiting import until

# None of these may cost a request, whichever other faults are under way.
_SETTINGS = {
    "prefill-policy": list(PREFILL_POLICIES),
    "decode-policy": list(DECODE_POLICIES),
    "max-per-prefiller": [0, 0, 2, 8],
    "max-per-rank": [0, 0, 0, 3, 6, 16],
    "max-local-prefill": [0, 0, 0, 16],
    "tokenize-once-from": [8000, 30],
    "queue-size": [100, 1024],
    "max-attempts": [3, 5],
    "max-resumes": [5, 8],
    "stall-timeout": [90, 120],
    "hold-tool-calls": [False, False, True],
}
_MISTAKES = (
    "decode-polcy: barrier\n",
    "max-per-rank: many\n",
    "kv-lease: 4\n",  # for the second time
    'alias: ["half=writ',
    "deployments:\n\tsecond: {}\n",
    "deployments: {third: {port: 1}}\n",
)
# The engines that are replaced together, by the member that is drained for it.
ENGINES = {
    "named prefiller": ["named prefiller"],
    "registered prefiller": ["registered prefiller"],
    "HTTP node": ["stock rank 0", "stock rank 1"],
    "node A": ["lockstep group"],
}
_AWAY_SECONDS = 3
_LINGERING = {"kind": "delay", "after_tokens": 8, "seconds": 2, "times": 100}
_DEFAULT = "deployment=default"


async def change_settings(fleet, rng):
    fleet.config.keys |= {key: rng.choice(values) for key, values in _SETTINGS.items()}
    await fleet.config.reload(fleet, rng)


async def break_file(fleet, rng):
    # The members are left out too, so that it shows if any part of the file is applied.
    keys = {k: v for k, v in fleet.config.keys.items() if k not in (PREFILL, DECODE, "deployments")}
    texts = ["", *(as_yaml(keys) + mistake for mistake in _MISTAKES)]
    await fleet.config.reload_broken(fleet, rng, rng.choice(texts))


async def unlist(fleet, part, rng):
    """Take a member out of the file. It may be back before its last request has ended."""
    fleet.config.keys[part.role].remove(part.address)
    await fleet.config.reload(fleet, rng)
    await asyncio.sleep(rng.choice([0, _AWAY_SECONDS]))
    fleet.config.keys[part.role].append(part.address)
    await fleet.config.reload(fleet, rng)


async def unlist_second_deployment(fleet, load, rng):
    """Remove it and its canary while they have open requests, and then add them again."""

    async def deployments(doors):
        every = [one for door in doors for one in (await door.status())["deployments"]]
        return [one for one in every if one["name"] in (SECOND, CANARY)]

    async def all_have_arrived():
        sent = load.open_to_second
        return sum(one["in_flight"] for one in await deployments(fleet.operator.choose())) >= sent

    # A request that arrived after the reload would rightly get a 404.
    await until(lambda: load.open_to_second, seconds=60)
    load.asks_second = False
    await until(all_have_arrived, seconds=60)
    removed = {name: fleet.config.keys["deployments"].pop(name) for name in (SECOND, CANARY)}
    await fleet.config.reload(fleet, rng)
    assert not await deployments(fleet.doors)
    await asyncio.sleep(rng.choice([0, _AWAY_SECONDS]))
    fleet.config.keys["deployments"] |= removed
    await fleet.config.reload(fleet, rng)
    # A reload probes new members before it takes effect, so they must serve at once.
    load.asks_second = True


async def pause(fleet, victim=None, empties_store=False):
    """Pause as for a weight update. Meanwhile no engine may run a request or hold KV.

    The front door `victim` is killed during the pause, and must then still be paused.
    """
    await fleet.operator.pause(_DEFAULT)
    if empties_store:
        await fleet.store.restart()
    if victim:
        await _kill_in_pause(fleet, victim)
    await asyncio.sleep(_AWAY_SECONDS)
    for door in fleet.doors:
        await _check_paused(door)
    for name in (name for names in ENGINES.values() for name in names):
        engine = fleet.client_of(fleet.parts[name])
        assert (await engine.get("/is_paused")).json["is_paused"], f"{name} is not paused"
        stats = (await engine.get("/sim/stats")).json
        assert stats["running"] == stats["kv_held"] == 0, f"{name} is paused with work: {stats}"
    await fleet.operator.call(f"/resume?{_DEFAULT}")


async def change_weights(fleet, absent):
    """Load other weights in a pause of which the door `absent` hears nothing."""
    absent.life.missed_pause |= absent.life.open
    absent.life.is_missing_pause = True
    [answer] = await fleet.operator.pause(_DEFAULT, but=absent)
    assert absent.is_among(answer["unreached"]), f"{absent.part.name} is not named: {answer}"
    absent.life.is_missing_pause = False
    await _load_in_place(fleet, fleet.weights, (PREFILL, DECODE))
    await fleet.operator.call(f"/resume?{_DEFAULT}", but=absent)
    await asyncio.sleep(_AWAY_SECONDS)


async def change_weights_of_sglang(fleet, deployment, victim=None):
    """Its own pause neither waits for requests nor clears the cache, but ours must do both."""
    query, roles = f"deployment={deployment}", sglang.ROLES[deployment]
    await fleet.operator.pause(query)
    await _load_in_place(fleet, fleet.weights_of_sglang[deployment], roles)
    if victim:
        await _kill_in_pause(fleet, victim, query)
    await asyncio.sleep(_AWAY_SECONDS)
    for door in fleet.doors:
        await _check_paused(door, query)
    for part in fleet.engines_with(*roles):
        for engine in fleet.engines_of(part):
            assert (await engine.get("/ready")).status == 503, f"{part.name} is not paused"
            stats = (await engine.get("/sim/stats")).json
            assert not stats["open"], f"{part.name} is paused with work: {stats}"
    await fleet.operator.call(f"/resume?{query}")


async def _load_in_place(fleet, weights, roles):
    weights.add(in_place=True)
    for part in fleet.engines_with(*roles):
        for engine in fleet.engines_of(part):
            answer = await engine.post({"version": weights.newest}, "/sim/weights")
            assert answer.status == 204
    weights.drop_old()


async def _kill_in_pause(fleet, victim, query=_DEFAULT):
    async with fleet.config.lock:
        await fleet.restart(victim, await victim.doom())
    await _check_paused(victim, query)
    await fleet.list_again(victim)


async def _check_paused(door, query=_DEFAULT):
    answer = await door.ask("GET", f"/is_paused?{query}")
    assert answer.json["is_paused"], f"{door.life.name} has forgotten the pause"


async def upgrade(fleet, rng):
    """Roll both roles to other weights, in the order that docs/fleet.md gives."""
    fleet.weights.add()
    spares = [fleet.add_spare(role) for role in (PREFILL, DECODE)]
    await asyncio.gather(*map(fleet.start, spares))
    for spare in spares:
        fleet.config.keys[spare.role].append(spare.address)
    await fleet.config.reload(fleet, rng)
    await fleet.until_all_are_used()

    members = [fleet.parts[name] for name in rng.sample(list(ENGINES), len(ENGINES))]
    last = next(member for member in members if member.role == PREFILL)
    for member in sorted(members, key=lambda member: member is last):
        await _drain(fleet, member)
        await asyncio.gather(*(_replace(fleet, name) for name in ENGINES[member.name]))
        await fleet.operator.call("/instances/add", {"instances": member.address})
        await fleet.until_whole(member.role)

    for spare in reversed(spares):
        await _drain(fleet, spare)
        fleet.config.keys[spare.role].remove(spare.address)
        await fleet.config.reload(fleet, rng)
        await fleet.stop(spare, signal.SIGTERM)
        del fleet.parts[spare.name]
    fleet.weights.drop_old()
    # A member whose new root has gone unnoticed has no partner now, and would get no work.
    await fleet.until_all_are_used()


async def upgrade_roughly(fleet, rng):
    """Restart every engine with other weights, in any order, with no drain and no spare.

    At times no pair agrees, so that decoders are sent KV which they cannot read.
    """
    fleet.weights.add()
    members = rng.sample(list(ENGINES), len(ENGINES))
    last_decoder = [name for name in members if fleet.parts[name].role == DECODE][-1]
    for member in members:
        if member == last_decoder:
            fleet.weights.cut_off_old()
        await asyncio.gather(*(_replace(fleet, name) for name in ENGINES[member]))
        await fleet.until_whole(fleet.parts[member].role)
    fleet.weights.drop_old()
    await fleet.until_all_are_used()


async def move(fleet, member):
    """Move a decoder's streams away, restart its engines once it is empty, and put it back."""
    name = "sglang ranks" if member.name == "sglang node" else member.name
    # Most replies would otherwise end before they are moved.
    for engine in fleet.engines_of(fleet.parts[name]):
        await engine.post(_LINGERING, "/sim/faults")
    await asyncio.sleep(_LINGERING["seconds"] / 2)
    await _drain(fleet, member, move=True)
    await _replace(fleet, name)
    await fleet.operator.call("/instances/add", {"instances": member.address})


async def _replace(fleet, name):
    await fleet.stop(fleet.parts[name], signal.SIGTERM)
    await fleet.start(fleet.parts[name])


async def _drain(fleet, member, **fields):
    async def is_empty():
        body = {"instances": member.address, **fields}
        answers = await fleet.operator.call("/instances/drain", body)
        return all(answer["empty"] and not answer.get("unreached") for answer in answers)

    await until(is_empty, seconds=60, longest_delay=0.2)
