"""A door whose every process was frozen does not act on what it knew."""

import asyncio
import contextlib
import json

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.doors import frozen_process
from tests.support.replies import question
from tests.support.rig import COMPLETIONS, PATIENT
from tests.support.waiting import until
from tests.system.doors.test_agreed import serving
from tests.system.fleet.parts import plain
from tests.system.tenants.parts import key, send, tenants


async def test_workers_that_wake_follow_limits_drains_and_reloads(store, rig, processes, tmp_path):
    kept, drained = await rig.sim("decode"), await rig.sim("decode")

    def configure(**more):
        keys = tenants(capped={"max-concurrent": 2}, free={}, **more)
        path.write_text(json.dumps(plain(kept, drained) | keys))

    def ask(tenant):
        return frozen.posting(question(COMPLETIONS, "a", 4), headers=key(tenant), timeout=PATIENT)

    async def is_revoked():
        return (await ask("revoked")).status == 401

    flags = "--config", (path := tmp_path / "lockstep.yaml"), *store.flags
    configure(revoked={})
    both = await asyncio.gather(processes.pd(*flags, "--workers", 2), rig.pd(*flags))
    frozen, other = await serving(both)
    assert not await is_revoked()
    with contextlib.ExitStack() as freeze:
        for process in frozen.process, *frozen.workers():
            freeze.enter_context(frozen_process(process))
        body = {"instances": drained.address}
        assert (await other.post(body, "/instances/drain", timeout=PATIENT)).json["unreached"]
        configure()
        assert "a reload follows" in (await other.post(b"", "/reload")).json["warning"]
        kept.routes.faults.add(Fault("hang", after_tokens=1, times=2))
        running = [send(other, "capped", stream=True) for _ in range(2)]
        await until(lambda: stat([kept], "open") == [2])
        tokens = stat([drained], "tokens")
    answers = await asyncio.gather(*map(ask, ["capped"] * 4 + ["free"] * 4))
    assert [one.status for one in answers] == [429] * 4 + [200] * 4
    assert stat([drained], "tokens") == tokens
    await until(is_revoked)
    for posting in running:
        posting.cancel()
    await asyncio.wait(running)
