import asyncio
import socket

import pytest

from proxy_core.config import values
from registry import refusals
from registry.hosts import Guard, Hosts, Trust
from registry.refusals import MOST_REFUSALS, Refusals
from tests.support.clock import advance
from tests.support.waiting import until

NAMED, ALLOWED, STRANGER = "198.51.100.2", "203.0.113.7", "198.51.100.66"


@pytest.fixture
async def dns(monkeypatch, skipping_clock):
    """Map each name to its addresses, or to the number of an error."""
    answers = {}

    async def getaddrinfo(host, *_, **__):
        if isinstance(answer := answers.get(host, socket.EAI_NONAME), int):
            raise socket.gaierror(answer, "no answer")
        return [(0, 0, 0, "", (address, 0)) for address in answer]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    return answers


@pytest.fixture
async def guard():
    hosts = Hosts([values.network("203.0.113.9/24"), values.network("2001:db8::/48")])
    yield Guard(hosts, "--register-port")
    hosts.close()


@pytest.mark.parametrize(
    ("host", "trust"),
    [
        *((host, Trust.OURS) for host in ("127.0.0.2", "::1", "::ffff:127.0.0.1")),
        *((host, Trust.ALLOWED) for host in (ALLOWED, f"::ffff:{ALLOWED}", "2001:db8::1%eth0")),
        *((host, Trust.NONE) for host in (NAMED, STRANGER, "2001:db8:1::1")),
    ],
)
async def test_every_spelling_of_an_address_is_judged_alike(guard, host, trust):
    guard.follow(lambda: [NAMED])
    assert guard.hosts.trust_in(host) is trust
    assert guard.admits(host) == (trust > Trust.NONE or host == NAMED)


async def test_a_name_is_followed_through_changes_and_outages_of_dns(guard, dns):
    dns["engine"] = [NAMED]
    guard.follow(lambda: ["engine"])
    assert await guard.check_patiently(NAMED)
    dns["engine"] = [STRANGER]
    await until(lambda: guard.admits(STRANGER) and not guard.admits(NAMED))
    dns["engine"] = socket.EAI_AGAIN
    await advance(2)  # so that the last answer is no longer fresh
    assert not await guard.check_patiently(NAMED)
    assert guard.admits(STRANGER)
    del dns["engine"]
    await until(lambda: not guard.admits(STRANGER))


async def test_a_name_is_as_good_as_the_worst_of_its_addresses(guard, dns):
    dns |= {"mixed": ["127.0.0.1", STRANGER], "ours": ["127.0.0.1", ALLOWED]}
    hosts, judged = guard.hosts, {}
    for name in (*dns, "unknown"):
        hosts.names.when_known(
            name,
            lambda name=name: judged.update({name: (hosts.trust_in(name), guard.admits(name))}),
        )
    await until(lambda: len(judged) == 3)
    refused = (Trust.NONE, False)
    assert judged == {"mixed": refused, "ours": (Trust.ALLOWED, True), "unknown": refused}


def test_a_flood_of_strangers_fills_neither_memory_nor_the_log(caplog):
    record = Refusals()
    for number in range(5000):
        record.add(f"2001:db8::{number:x}", "--register-port", "")
        record.add(STRANGER, "--register-port", "the cure")
    assert len(record.status()) == MOST_REFUSALS
    assert [one.count for one in record.status() if one.host == STRANGER] == [5000]
    assert len(caplog.records) == refusals._MOST_LINES
    assert caplog.text.count("the cure") == 1
