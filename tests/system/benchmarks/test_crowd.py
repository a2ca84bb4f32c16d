"""The checks behind the crowd's figures pass what is right, and can fail."""

import itertools

import msgspec
import pytest

from benchmarks.tenants.crowd import mix
from benchmarks.tenants.crowd.replies import ENGINE, judge
from benchmarks.tenants.crowd.tries import Outcome
from benchmarks.tenants.crowd.usage import UsageLine, audit
from engine_sim.request_log import Entry
from engine_sim.scheduler import Collective
from tests.support.replies import event


@pytest.mark.parametrize(
    ("tenant", "kind"),
    [(mix.AGENTS, "tool calls"), (mix.EVALS, "samples"), (mix.EVALS, "samples, not streamed")],
)
async def test_only_the_right_reply_is_whole(rig, tenant, kind):
    asks = (mix.ask(tenant, number) for number in itertools.count())
    ask = next(one for one in asks if one.kind == kind and one.body.get("n", 1) < 4)
    engine = await rig.sim("decode", Collective(1, 0), parser=ENGINE.parser, version=ENGINE.version)
    right = (await engine.client.post(ask.body, ask.path)).body
    assert judge(ask, right) is Outcome.WHOLE
    if ask.body["stream"]:
        events = right.split(b"\n\n")
        assert judge(ask, b"\n\n".join(events[:60] + events[61:])) is Outcome.WRONG
        assert judge(ask, right + event({"error": {}})) is Outcome.ERROR_INSIDE
    await engine.client.post({"version": 1}, "/sim/weights")
    assert judge(ask, (await engine.client.post(ask.body, ask.path)).body) is Outcome.WRONG


def test_a_usage_line_must_equal_the_engines_count_or_say_that_it_is_an_estimate():
    prefill = Entry("id", "a", "prefill", 1, 2, 0, 100, 16, 84, [1], True, 0, 0, 0)
    decode = msgspec.structs.replace(prefill, role="decode", computed_tokens=0)
    # The first sample is suspended and continued. The second is begun twice.
    decoded = [(0, 100, 20), (0, 120, 10), (1, 100, 5), (1, 100, 30)]
    legs = [prefill] + [
        msgspec.structs.replace(decode, seed=seed, prompt_tokens=size, made=[made])
        for seed, size, made in decoded
    ]

    def verdict(*counts, estimated=(), lines=1):
        found = audit([UsageLine("a", 200, *counts, list(estimated))] * lines, {"a": legs}, [])
        return "untrue" if found.untrue else dict(found.error_total)

    assert verdict(100, 16, 60) == {}
    assert verdict(100, 16, 57, estimated=["completion_tokens"]) == {"completion_tokens": 3}
    for counts in [(120, 16, 60), (100, 0, 60), (100, 16, 65), (0, 0, 0)]:
        assert verdict(*counts) == "untrue"
    assert verdict(99, 16, 57, estimated=["completion_tokens"]) == "untrue"
    assert verdict(100, 16, 60, lines=0) == verdict(100, 16, 60, lines=2) == "untrue"
