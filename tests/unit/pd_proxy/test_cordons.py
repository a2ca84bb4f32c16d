"""Drains and removals, and what a DP proxy is told about them."""

import pytest

from pd_proxy.discovery.commands import Commands
from pd_proxy.discovery.cordons import Cordons
from registry.address import Address
from registry.messages import Heartbeat, NodeCommand, RankCommand, RankReport, Role

NODE, OTHER, RANK = (Address("127.0.0.1", port) for port in (1, 2, 3))


def heartbeat(incarnation="first", drained=False, rank_state="up", address=NODE):
    ranks = (RankReport(str(RANK), rank_state),)
    return Heartbeat(Role.DECODE, address, incarnation=incarnation, drained=drained, ranks=ranks)


def drained_and_then(*heartbeats):
    cordons = Cordons()
    cordons.drain(NODE)
    for one in heartbeats:
        cordons.hear(one)
    return cordons


@pytest.mark.parametrize(
    ("heard", "lasts"),
    [
        pytest.param([heartbeat()], True, id="not confirmed yet"),
        pytest.param([heartbeat(drained=True), heartbeat()], False, id="put back elsewhere"),
        pytest.param([heartbeat(drained=True), heartbeat("second")], True, id="restarted"),
        pytest.param([heartbeat("", drained=True), heartbeat("")], True, id="no incarnation"),
        pytest.param([heartbeat(drained=True), heartbeat(address=OTHER)], True, id="another node"),
    ],
)
def test_only_the_process_that_confirmed_a_drain_can_end_it(heard, lasts):
    assert drained_and_then(*heard).is_drained(NODE) is lasts


def test_a_second_drain_keeps_the_confirmation():
    cordons = drained_and_then(heartbeat(drained=True))
    cordons.drain(NODE)
    assert cordons.drains() == {NODE: "first"}


def test_a_drain_made_at_another_front_door_does_not_become_ours():
    cordons = Cordons()
    cordons.hear(heartbeat(drained=True))
    assert cordons.drains() == {}


def test_a_removal_and_a_drain_end_apart():
    cordons = drained_and_then()
    cordons.remove(NODE)
    cordons.remove(OTHER)
    cordons.readmit(NODE)
    assert (cordons.is_drained(NODE), cordons.removals()) == (True, {OTHER})
    cordons.end_drain(NODE)
    assert (cordons.is_drained(NODE), cordons.is_removed(OTHER)) == (False, True)


def test_what_is_restored_or_read_is_a_copy():
    cordons, drains, removals = Cordons(), {NODE: "first"}, {OTHER}
    cordons.restore(drains, removals)
    for container in (drains, removals, cordons.drains()):
        container.clear()
    assert (cordons.drains(), cordons.removals()) == ({NODE: "first"}, {OTHER})


def test_a_node_is_told_its_drain_until_it_confirms_and_an_engine_never():
    due = Commands().due
    assert due(heartbeat(), is_drained=True) == [NodeCommand.DRAIN]
    assert due(heartbeat(drained=True), is_drained=True) == []
    assert due(Heartbeat(Role.DECODE, NODE), is_drained=True) == []


def test_putting_back_is_told_until_it_is_done_and_undoes_no_later_drain():
    commands = Commands()
    commands.put_back(NODE)
    commands.hear(heartbeat(drained=True))
    assert commands.due(heartbeat(drained=True), is_drained=False) == [NodeCommand.RESUME]
    commands.hear(heartbeat())
    assert commands.due(heartbeat(drained=True), is_drained=False) == []


def test_a_new_drain_cancels_putting_back():
    commands = Commands()
    commands.put_back(NODE)
    commands.keep_out(NODE)
    assert commands.due(heartbeat(drained=True), is_drained=True) == []


def test_a_rank_is_told_until_its_state_follows():
    commands = Commands()
    commands.tell_rank(NODE, RANK, NodeCommand.DRAIN)
    commands.hear(heartbeat())
    assert commands.due(heartbeat(), is_drained=False) == [RankCommand(NodeCommand.DRAIN, RANK)]
    commands.hear(heartbeat(rank_state="drained"))
    assert commands.due(heartbeat(), is_drained=False) == []
