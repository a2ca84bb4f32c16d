"""Adding up workers' latencies and metrics, and asking them. None of it needs a socket."""

import asyncio
import math
import random

import pytest
from msgspec import msgpack

from pd_proxy.doors.messages import Worker
from pd_proxy.report.figures import figures_of, for_another_door
from pd_proxy.report.polling import PATIENCE, Poll
from pd_proxy.report.sums import summed
from pd_proxy.report.tally import Sheet, Tally, joined
from proxy_core.observe.observer import Observer
from proxy_core.observe.recent import ChartData, RecentWindow, Sample, Totals, history, summary
from proxy_core.observe.series import counter, gauge
from proxy_core.status import DeploymentStatus, Finding, PdStatus, UsageLogStatus
from registry import clock


def window_of(times):
    window = RecentWindow()
    for number, seconds in enumerate(times):
        window.note(Sample(10 * number / len(times), seconds, None, {}))
    return window.figures(Totals(10, 0, 0, 0, 0))


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_are_those_of_all_workers_streams_together(seed):
    chance = random.Random(seed)
    workers = [
        [scale * chance.lognormvariate(0, 0.5) for _ in range(chance.randrange(2000))]
        for scale in (0.02, 0.1, 3)
    ]
    together = sorted(seconds for times in workers for seconds in times)
    merged = summary([window_of(times) for times in workers]).first_token_ms
    for share, ms in ((50, merged.p50), (99, merged.p99)):
        exact = together[math.ceil(share * len(together) / 100) - 1]
        assert ms == pytest.approx(1000 * exact, rel=0.02)


def test_a_worker_that_cannot_keep_all_its_samples_still_outweighs_the_rest():
    workers = [window_of([0.01] * 10_000), window_of([1] * 2000), window_of([1] * 2000)]
    assert summary(workers).first_token_ms.p50 == 10


def test_the_history_adds_a_young_worker_only_where_it_has_lived():
    def past(started):
        chart = ChartData(window := RecentWindow())
        for tick in range(int(4 * started), 401):
            window.note_totals(totals := Totals(tick / 4, tick, 0, 0, 0))
            chart.note(totals)
        return chart.past(100)

    rates = {one.seconds_ago: one.requests_per_second for one in history([past(79.25), past(0)])}
    assert {rate for ago, rate in rates.items() if 24 <= ago <= 90} == {4}
    assert {rate for ago, rate in rates.items() if ago <= 16} == {8}


def test_findings_are_not_repeated_and_no_error_text_leaves_its_door():
    def status(*members, **more):
        findings = [Finding("fault", "no_hand_off", member, "", "") for member in members]
        deployments = [DeploymentStatus(name="default", findings=findings)]
        return PdStatus(serving=True, members=[], deployments=deployments, **more)

    def figures(status):
        return figures_of(status, Observer(int, True, None), b"secret", with_past=False)

    own = status("p", usage_log=UsageLogStatus(unwritten=2))
    other = status("p", "q", usage_log=UsageLogStatus(5, 0, "private"), state_error="private")
    sent = for_another_door(figures(other), "b")
    assert b"private" not in msgpack.encode(sent)
    whole = summed(own, [[figures(own)] * 2, [sent] * 2], b"secret")
    assert [finding.member for finding in whole.deployments[0].findings] == ["p", "q"]
    assert whole.usage_log.unwritten == 7  # a door's workers have one log
    assert "the front door b" in whole.state_error


class Process:
    """A worker whose tenant's total comes from a ledger."""

    def __init__(self, found, ledger):
        self.requests, self.ledger, self.members = 0, ledger, {"m": 0}
        self.tally = Tally(found, self.metrics(), 0)

    def serve(self):
        self.requests += 1
        self.ledger += 1
        self.members = {name: count + 1 for name, count in self.members.items()}

    def metrics(self):
        by_member = {(name,): count for name, count in self.members.items()}
        return [
            counter("requests", "", self.requests),
            counter("tenant_requests", "", {("t",): self.ledger}, ["tenant"]),
            counter("member_requests", "", by_member, ["member"]),
            counter("worker_replacements", "", 0),
            gauge("requests_in_flight", "", 1),
            gauge("serving", "", 1),
        ]

    def sheet(self, now=0):
        return msgpack.decode(msgpack.encode(self.tally.sheet(self.metrics(), now)), type=Sheet)


def scraped(worker, sheets):
    families = joined(worker.metrics(), sheets, sheets)
    return {one.name.removeprefix("lockstep_"): one.value for it in families for one in it.samples}


@pytest.mark.parametrize("seed", range(10))
def test_no_counter_goes_down_whichever_workers_are_scraped_slow_or_replaced(seed):
    chance, served, replaced, before = random.Random(seed), 0, 0, {}
    workers = [Process(None, 100) for _ in range(3)]
    sheets = [one.sheet() for one in workers]
    for _ in range(200):
        number, luck = chance.randrange(3), chance.random()
        if luck < 0.6:
            workers[number].serve()
            served += 1
        elif luck < 0.7:
            # The ledger is written a little behind.
            workers[number] = Process(sheets[number], workers[number].ledger - chance.randrange(2))
            sheets[number], replaced = workers[number].sheet(), replaced + 1
        else:
            for answering in {number, *chance.sample(range(3), chance.randrange(4))}:
                sheets[answering] = workers[answering].sheet()
            now = scraped(workers[number], sheets)
            assert all(now[name] >= value for name, value in before.items())
            assert now["requests_total"] <= served
            assert now["tenant_requests_total"] <= 300 + served
            assert now["worker_replacements_total"] == replaced
            assert (now["requests_in_flight"], now["serving"]) == (3, 1)
            before = now
    assert before["requests_total"] > served / 2


def test_a_members_series_leave_with_it_and_go_on_if_it_is_soon_back():
    worker = Process(None, 0)
    for _ in range(2):
        worker.serve()
    worker.sheet()
    worker.members = {}
    assert "member_requests_total" not in scraped(worker, [worker.sheet(10)])
    worker.members = {"m": 1}
    assert scraped(worker, [worker.sheet(20)])["member_requests_total"] == 3
    worker.members = {}
    assert not any("member" in family for family, _, _ in worker.sheet(9999).totals)


async def test_a_flood_is_one_question_and_a_frozen_worker_is_waited_for_once(skipping_clock):
    well, frozen = Worker("a", "a"), Worker("b", "b")
    asked, thaw = [], asyncio.Event()

    async def ask(worker):
        asked.append(worker)
        if worker is frozen:
            await thaw.wait()
        return worker.id

    poll = Poll(lambda: [well, frozen], ask)
    assert await asyncio.gather(*(poll.answers() for _ in range(100))) == [{well: "a"}] * 100
    assert asked == [well, frozen]
    began = clock.now()
    for _ in range(4):
        assert await poll.answers() == {well: "a"}
    assert 0.29 < clock.now() - began < PATIENCE
    assert asked.count(frozen) == 1
    thaw.set()
    assert await poll.answers() == {well: "a", frozen: "b"}
