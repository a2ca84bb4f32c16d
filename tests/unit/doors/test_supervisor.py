"""What a supervisor keeps for its workers."""

from pd_proxy.workers.lines import Echoes
from pd_proxy.workers.registrations import Registrations
from registry.address import Address
from registry.hosts import Trust
from registry.messages import Goodbye, Heartbeat, Role

NODE = Role.DECODE, Address("node", 1)


def kept(registrations, now):
    return [(one.message.incarnation, one.trust) for one in registrations.current(now)]


def test_a_new_worker_is_told_of_the_members_that_its_siblings_have():
    registrations = Registrations(lease=15)
    registrations.add(Heartbeat(*NODE, incarnation="old"), print, Trust.KEYED, 0)
    registrations.add(Heartbeat(*NODE, incarnation="new"), print, Trust.KEYED, 1)
    registrations.add(Goodbye(*NODE, "old"), print, Trust.KEYED, 2)
    registrations.add(Goodbye(*NODE, "new"), print, Trust.OURS, 2)
    registrations.add(Heartbeat(*NODE, incarnation="keyless"), print, Trust.OURS, 3)
    assert kept(registrations, 15) == [("new", Trust.KEYED), ("keyless", Trust.OURS)]
    assert kept(registrations, 16) == [("keyless", Trust.OURS)]
    registrations.add(Goodbye(*NODE, "keyless"), print, Trust.OURS, 17)
    assert kept(registrations, 17) == []


def test_a_node_hears_each_command_once_and_none_that_is_out_of_date():
    registrations, heard = Registrations(lease=15), []
    first = registrations.add(Heartbeat(*NODE), heard.append, Trust.OURS, 0).number
    for _ in range(3):
        registrations.answer(first, b"drain")
    second = registrations.add(Heartbeat(*NODE), heard.append, Trust.OURS, 3).number
    registrations.answer(first, b"resume")
    registrations.answer(second, b"drain")
    assert heard == [b"drain", b"drain"]


def test_a_line_is_news_unless_a_sibling_has_just_said_it():
    echoes = Echoes()
    said = [(0, 0), (1, 0.1), (2, 2), (1, 5), (0, 5.1), (2, 100)]
    news = [echoes.is_news("it is down", worker, now) for worker, now in said]
    assert news == [True, False, False, True, False, True]
