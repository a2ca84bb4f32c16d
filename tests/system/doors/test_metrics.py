"""One /metrics and one /status for a door with workers, as real processes."""

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import until

STREAM = {"prompt": "hello", "max_tokens": 3, "stream": True}


class Scraper:
    """Fails if a total goes down or vanishes."""

    def __init__(self, door):
        self._door, self._totals = door, {}

    async def scrape(self):
        answer = await self._door.get("/metrics")
        families = list(text_string_to_metric_families(answer.body.decode()))
        totals = {
            (one.name, *one.labels.values()): one.value
            for family in families
            if family.type != "gauge"
            for one in family.samples
        }
        assert [key for key, value in self._totals.items() if totals[key] < value] == []
        self._totals = totals
        self._samples = [one for family in families for one in family.samples]
        return self

    def __getitem__(self, name):
        return sum(one.value for one in self._samples if one.name.removeprefix("lockstep_") == name)

    def counts(self):
        names = "requests_total", "member_requests_total", "time_to_first_token_seconds_count"
        return [self[name] for name in (*names, "tenant_requests_total")]


async def test_totals_cover_all_workers_and_outlast_a_slow_or_dead_one(rig, processes, tmp_path):
    engine = await rig.sim("decode", connector="none")
    flags = "--connector", "none", "--decode", engine.address, "--usage-log", tmp_path / "usage"
    door = await processes.pd("--workers", 2, *flags)
    await door.until_status(lambda status: status["serving"] and not status["findings"])
    scraper = Scraper(door)
    for _ in range(5):
        assert (await door.post(STREAM)).status == 200
    for _ in range(2):
        status = await door.until_status(lambda status: status["doors"][0]["answered"] == 2)
        assert status["members"][0]["requests"] == status["tenants"][0]["usage"][0]["requests"] == 5
    for _ in range(2):
        assert (await scraper.scrape()).counts() == [5] * 4
    assert (scraper["workers"], scraper["serving"], scraper["member_up"]) == (2, 1, 1)
    first, second = door.workers()
    memory = sum(one.memory_info().rss for one in (first, second, psutil.Process(door.process.pid)))
    assert 0.9 * memory < scraper["process_resident_memory_bytes"] < 1.1 * memory

    await door.replace(first)
    for _ in range(2):
        assert (await door.post(STREAM)).status == 200
    for _ in range(2):
        assert (await scraper.scrape()).counts() == [7] * 4
        assert scraper["worker_replacements_total"] == 1
    status = await door.until_status(lambda status: status["doors"][0]["answered"] == 2)
    assert [finding["kind"] for finding in status["findings"]] == ["worker"]
    assert status["tenants"][0]["usage"][0]["requests"] == 7

    second.suspend()
    try:
        await until(lambda: second.status() == psutil.STATUS_STOPPED)
        assert (await scraper.scrape()).counts() == [7] * 4
        status = await door.status()
        assert "these figures lack 1 of the 2 workers" in status["findings"][-1]["problem"]
    finally:
        second.resume()
