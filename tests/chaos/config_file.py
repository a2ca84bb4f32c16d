"""The front doors' config file, which a chaos run rewrites and reloads."""

import asyncio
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
        """Write the keys, and return once both front doors have applied them."""
        async with self.lock:
            await self._apply(fleet, rng)

    async def reload_broken(self, fleet, rng, text):
        """Have the front doors refuse `text`, and then mend the file."""
        async with self.lock:
            named = await _named_members(fleet)
            self.path.write_bytes(text.encode())
            for door in fleet.doors:
                before, after = await _reload(door, rng, status=400)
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
        for door in fleet.doors:
            before, after = await _reload(door, rng, status=200)
            applied = {"reloads": before["reloads"] + 1, "error": "", "needs_restart": []}
            assert after == applied, after


def as_yaml(keys):
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items())


async def _reload(door, rng, status):
    """Reload in either way. Return what /status says of the file before and after."""

    async def config():
        return (await door.status())["config"]

    async def changed():
        return (now := await config()) != before and now

    before = await config()
    if rng.random() < 0.5:
        door.part.service.process.send_signal(signal.SIGHUP)
    else:
        answer = await door.ask("POST", "/reload")
        assert answer.status == status, f"/reload: {answer.status} {answer.body}"
    return before, await until(changed, seconds=60)


async def _named_members(fleet):
    members = [(door.part.name, one) for door in fleet.doors for one in await door.members()]
    return {(name, one["address"]) for name, one in members if one["source"] == "flag"}
