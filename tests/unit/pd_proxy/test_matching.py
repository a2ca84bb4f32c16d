"""Which engines suit a request while they differ, as they do during an upgrade."""

import pytest

from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import StartOver
from proxy_core.family.traits import Traits
from proxy_core.scheduling.simple import RoundRobin
from proxy_core.vllm.family import VLLM
from registry.messages import Build


class Engines:
    """An engine whose name starts with `p` is a prefiller."""

    def __init__(self, **by_name):
        self.prefillers = Pool("prefill", RoundRobin(), family=VLLM)
        self.decoders = Pool("decode", RoundRobin(), family=VLLM)
        self.matching, self.named = Matching(self.prefillers, self.decoders), {}
        for name, facts in by_name.items():
            self._add(name, **facts)

    def _add(self, name, root="old", length=1000, version="0.32.0"):
        pool = self.prefillers if name.startswith("p") else self.decoders
        engine = self.named[name] = pool.add(EndpointSpec.parse(f"{name}:1"), named=True)
        engine.note_models([{"id": "m", "root": root, "max_model_len": length}])
        engine.note_traits(Traits(version))
        engine.lifecycle.probe_passed()

    def these(self, *names):
        return frozenset(self.named[name] for name in names)

    def suitable_decoders(self, **constraints):
        return self._suitable(self.decoders, **constraints)

    def prefillers_for(self, name, **constraints):
        [build] = self.named[name].builds
        return self._suitable(self.prefillers, decoder=(self.named[name], build), **constraints)

    def _suitable(self, pool, **fields):
        constraints = Constraints("m", **{"needs_prefiller": True} | fields)
        return [one.address.host for one in self.matching.suitable(pool, constraints)]


def test_both_legs_have_the_same_weights():
    engines = Engines(p1={}, p2={"root": "new"}, d1={}, d2={"root": "new"}, d3={"root": "odd"})
    assert engines.suitable_decoders() == ["d1", "d2"]
    assert [engines.prefillers_for(name) for name in ("d1", "d2")] == [["p1"], ["p2"]]


def test_a_resumed_stream_keeps_its_weights_or_has_no_engine():
    engines = Engines(p1={}, p2={"root": "new"}, d1={}, d2={"root": "new"})
    assert engines.suitable_decoders(began_on=Build(root="new")) == ["d2"]
    assert engines.suitable_decoders(began_on=Build(root="gone")) == []


def test_room_comes_before_trust_and_trust_before_the_version():
    engines = Engines(
        p1={"length": 9000}, d1={}, d2={"length": 9000}, d3={"length": 9000, "version": "0.36.0"}
    )
    long = {"lengths": (9000, 9000)}
    assert engines.suitable_decoders(**long) == ["d2"]
    assert engines.suitable_decoders(**long, avoid=engines.these("d2")) == ["d3"]
    assert engines.suitable_decoders(**long, avoid=engines.these("d2", "d3")) == ["d2"]


def test_a_length_is_rounded_up_to_some_engines_or_down_to_the_longest():
    matching = Engines(p1={}, d1={"length": 9000}).matching
    assert [matching.shortest_for(length) for length in (1, 1001, 10**6)] == [1000, 9000, 9000]


def test_when_all_have_failed_the_last_one_is_left_out_but_an_unable_one_always():
    engines = Engines(p1={}, d1={}, d2={})
    both = engines.these("d1", "d2")
    assert engines.suitable_decoders(avoid=both, failed_last=engines.these("d1")) == ["d2"]
    assert engines.suitable_decoders(unable=both) == []


def test_only_a_suspended_stream_may_use_a_drained_engine():
    engines = Engines(p1={}, d1={})
    engines.named["d1"].lifecycle.drained("for a test")
    resumed = {"began_on": Build(root="old")}
    assert engines.suitable_decoders(**resumed) == []
    assert engines.suitable_decoders(**resumed, is_suspended=True) == ["d1"]


def test_a_request_whose_decoder_has_no_partner_starts_over_if_it_can():
    engines = Engines(p1={}, d1={}, d2={"root": "new"})
    with pytest.raises(StartOver):
        engines.prefillers_for("d2")
    assert engines.prefillers_for("d2", can_start_over=False) == []


def test_a_pair_is_kept_apart_until_it_is_let_pair():
    engines = Engines(p1={}, p2={}, d1={})
    pair = engines.named["p1"], engines.named["d1"]
    engines.matching.keep_apart(*pair)
    assert engines.prefillers_for("d1") == ["p2"]
    engines.matching.let_pair(*pair)
    assert engines.prefillers_for("d1") == ["p1", "p2"]
