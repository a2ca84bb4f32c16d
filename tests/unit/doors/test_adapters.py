"""Workers come to the same record of an adapter, in whichever order they hear of its changes."""

import itertools

from pd_proxy.admission.adapters import Adapters, Stage
from proxy_core.endpoints.adapters import Outcome, Result

DONE = [Result("a", Outcome.DONE, "", 200)]


def heard(*records):
    adapters = Adapters("listener")
    adapters.merge(records)
    return adapters


def test_a_change_whose_writer_is_lost_counts_as_partial_until_that_says_otherwise():
    begun = Adapters("writer").begin("d", "policy", False, 1.0)
    (listener := heard()).give_up([begun])
    listener.merge([begun])
    assert listener.get("d", "policy").stage is Stage.MIXED
    listener.merge([begun.after(DONE, None, unloads=False)])
    listener.give_up(listener.records)
    assert listener.get("d", "policy").stage is Stage.AGREED


def test_the_later_change_wins_even_if_its_writers_clock_is_behind():
    first = Adapters("writer").begin("d", "policy", False, 9.0)
    ended = first.after(DONE, None, unloads=False)
    second = heard(ended).begin("d", "policy", False, 1.0)
    assert second.was_replaced
    assert second.version != first.version
    for order in itertools.permutations([first, ended, second]):
        assert heard(*order).records == [second]
