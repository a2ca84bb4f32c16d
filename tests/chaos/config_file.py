"""The front doors' config file, which a chaos run rewrites and reloads."""

import asyncio
import functools
import json
import signal

from tests.support.waiting import until

_BYTE_ORDER_MARK = "\ufeff"


class ConfigFile:
    """Holds the file's keys. Faults of several roles change them, so one reloads at a time.

    Whoever restarts a front door holds the lock too, since none can start from a broken file.
    """

    def __init__(self, path, keys):
        self.path = path
        self.keys = keys
        self.lock = asyncio.Lock()

    def write(self, rng=None):
        text = as_yaml(self.keys)
        if rng and rng.random() < 0.3:
            text = _BYTE_ORDER_MARK + text.replace("\n", "\r\n")
        self.path.write_bytes(text.encode())

    async def reload(self, fleet, rng):
        """Write the keys, and return once all front doors have applied them."""
        async with self.lock:
            await self._apply(fleet, rng)

    async def reload_broken(self, fleet, rng, text):
        """Have the front doors refuse `text`, and then mend the file."""
        async with self.lock:
            named = await _named_members(fleet)
            self.path.write_bytes(text.encode())
            for before, after in await _reload(fleet, rng, status=400):
                assert after["error"], f"a broken file was applied: {text!r}"
                assert after["reloads"] == before["reloads"]
            # Requests must meet whatever the refused file has done.
            await asyncio.sleep(1)
            # Members that an earlier reload has dropped may have gone in the meantime.
            wanted = {*self.keys["prefill"], *self.keys["decode"]}
            lost = {one for one in named - await _named_members(fleet) if one[1] in wanted}
            assert not lost, f"a broken file has removed {lost}"
            await self._apply(fleet, rng)

    async def _apply(self, fleet, rng):
        self.write(rng)
        for before, after in await _reload(fleet, rng, status=200):
            # A door that was out of touch may hear of a reload after it has had its own.
            counts = before["reloads"] + 1, before["reloads"] + 1 + bool(fleet.store)
            assert after in [{"reloads": n, "error": "", "needs_restart": []} for n in counts], (
                after
            )


def as_yaml(keys):
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items())


async def _reload(fleet, rng, status):
    """Reload in either way. Return what each door's /status says of the file before and after."""

    async def config(door):
        return (await door.status())["config"]

    async def changed(door):
        return (now := await config(door)) != before[door] and now

    async def all_have_caught_up():
        return all([await config(door) != then for door, then in unreached.items()])

    before, after = {door: await config(door) for door in fleet.doors}, {}
    reached, unreached = [], {}  # the latter with what they said before the call
    for door in rng.sample(fleet.doors, len(fleet.doors)):
        if door in reached:
            assert await changed(door), f"/reload has not reached {door.life.name}"
        elif door not in unreached and not await changed(door):
            answer = await door.ask("POST", "/reload") if rng.random() < 0.5 else None
            # A door that lacks the store refuses the call, but still obeys the signal.
            if not answer or (fleet.store and answer.status == 503):
                door.part.service.process.send_signal(signal.SIGHUP)
            else:
                assert answer.status == status, f"/reload: {answer.status} {answer.body}"
                reached = [one for one in fleet.doors if one.is_among(answer.json.get("doors", ()))]
                away = [
                    one for one in fleet.doors if one.is_among(answer.json.get("unreached", ()))
                ]
                unreached |= {one: after.get(one, before[one]) for one in away}
        after[door] = await until(functools.partial(changed, door), seconds=60, longest_delay=0.1)
    # They must reload once they are back, and that must not meet the next file.
    await until(all_have_caught_up, seconds=60, longest_delay=0.1)
    return [(before[door], after[door]) for door in fleet.doors]


async def _named_members(fleet):
    members = [(door.part.name, one) for door in fleet.doors for one in await door.members()]
    return {(name, one["address"]) for name, one in members if one["source"] == "flag"}
