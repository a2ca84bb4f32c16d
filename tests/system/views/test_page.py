"""The live page in headless Chromium, served by a real front door."""

import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.cluster import start_cluster
from tests.support.doors import start_doors
from tests.support.waiting import until
from tests.system.views import large_cluster, many_tenants, mixed_fleet
from tests.system.views.conftest import HOSTILE

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
LONG_STREAM = b'{"prompt": "a b c", "max_tokens": 9999, "stream": true}'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")
expect.set_options(timeout=15_000)


@pytest.fixture
async def visit():
    """Opens a proxy's page, which must raise no error and ask for nothing but the status."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        page = await browser.new_page()
        allowed, asked, errors = set(), set(), []
        page.on("request", lambda request: asked.add(request.url.partition("?")[0]))
        page.on("pageerror", lambda error: errors.append(error))

        async def visit(proxy):
            allowed.update((f"{proxy.url}/", f"{proxy.url}/status"))
            await page.goto(proxy.url)
            return page

        yield visit
        await browser.close()
    assert errors == []
    assert asked == allowed


async def width_of(locator):
    return (await locator.bounding_box())["width"]


async def test_the_tree_and_real_work_against_idle_requests(pd, visit):
    page = await visit(pd)
    await expect(page.locator(".door")).to_contain_text(f"Front door{pd.address}serving")
    await expect(page.locator(".member").first).to_contain_text(f"{pd.prefiller.address}up")
    group = page.locator(".branch .branch", has_text="Group blue")
    for node in pd.nodes:
        names = group.locator(".member", has_text=node.address).locator(".rank .name")
        assert set(await names.all_inner_texts()) == {rank.address for rank in node.ranks}

    reader, writer = await pd.connect(LONG_STREAM)
    await reader.readuntil(b"data: ")
    working, empty = (page.locator(".rank", has_text=f"real{n} open") for n in (1, 0))
    await expect(working.locator(".share")).to_have_text(re.compile(r"^(9\d|100)% real"))
    await expect(empty.locator(".share")).to_have_text(["0% real"] * 3)
    await expect(empty.first.locator(".idle")).to_have_css("flex-basis", "100%")
    assert await width_of(working.locator(".work")) > await width_of(working.locator(".idle"))
    tokens = page.locator(".tile", has_text="Output tokens")
    await expect(tokens.locator(".figure")).to_have_text(re.compile("^[1-9]"))
    assert await width_of(tokens.locator("path.main")) > 0
    writer.close()


async def test_stock_ranks_show_load_and_an_outage_is_told(rig, visit):
    pd = (await start_cluster(rig, "nixl", way="link", decoders=2)).pd
    reader, writer = await pd.connect(LONG_STREAM)
    await reader.readuntil(b"data: ")
    page = await visit(pd)
    for words, width in (("1 open", "100%"), ("0 open", "0%")):
        await expect(page.locator(".rank", has_text=words).locator(".load")).to_have_css(
            "flex-basis", width
        )
    writer.close()

    await pd.stop()
    await expect(page.get_by_role("alert")).to_contain_text("Lost the proxy")
    await expect(page.locator("main.stale .rank")).to_have_count(2)
    await pd.start()
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_the_charts_are_there_at_first_paint_and_later_polls_are_short(rig, visit):
    pd = (await start_cluster(rig, "nixl")).pd

    async def has_a_past():
        await pd.post({"prompt": "a", "max_tokens": 20, "stream": True})
        history = (await pd.get("/status?history")).json["history"]
        return sum(bool(past["per_token_ms"]) for past in history) >= 2

    await until(has_a_past)
    assert "history" not in await pd.status()
    page = await visit(pd)
    # The page gets one answer, and waits in vain for the next.
    await page.route("**/status", lambda route: None)
    await page.reload()
    await expect(page.locator("path.main")).to_have_count(4)
    tile = await width_of(page.locator(".tile svg").first)
    for line in await page.locator("path.main").all():
        assert await width_of(line) > tile / 15
    await page.wait_for_event("request", lambda request: request.url.endswith("/status"))
    await page.unroute_all(behavior="ignoreErrors")


async def test_deployments_with_their_findings_and_a_pause(fleet, visit):
    page = await visit(fleet)
    await page.set_viewport_size({"width": 360, "height": 800})
    for problem, cure in (
        ("reload was refused", "mend the config file"),
        (f"big{fleet.decoder.address}: it computes the prompts", "--kv-transfer-config"),
        (f"bigprefill {fleet.lost.address} was lost", "look at its process"),
        ("smallPaused, and holding 1 request", "POST /resume?deployment=small"),
    ):
        await expect(page.locator("li", has_text=problem).locator(".cure")).to_contain_text(cure)
    big, small = await page.locator(".deployment").all()
    await expect(big.locator(".state")).to_have_text(["serving", "up", "up, at fault"])
    await expect(small.locator(".state")).to_have_text(["paused"] * 3)
    await expect(small.locator(".oldest")).to_contain_text("held by the pause")
    await expect(page.locator(".build")).to_have_text(["vLLM 0.32.0", "vLLM 0.35.0"])
    await expect(page.get_by_text("not serving")).to_have_count(0)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360

    await page.route("**/status*", lambda route: route.fulfill(json=mixed_fleet.status()))
    await expect(page.locator("li")).to_have_text(["".join(it) for it in mixed_fleet.NOTICES])
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_members_text_is_shown_as_text(pd_with_a_hostile_member, visit):
    page = await visit(pd_with_a_hostile_member)
    assert await page.locator(".member > .reason").text_content() == HOSTILE
    await expect(page.locator("h3")).to_have_text("Group [red]<b>g")
    await expect(page.locator(".rank .name")).to_have_text("[/]<i>r")
    await expect(page.locator("main").locator("img, b, u")).to_have_count(0)


async def test_it_asks_for_the_key_and_explains_a_403(rig, visit):
    pd = await rig.pd("--api-key", "client", "--admin-key", "secret")
    page = await visit(pd)
    for prompt, key in (("Enter this proxy's --admin-key", "client"), ("was refused", "secret")):
        await expect(page.get_by_text(prompt)).to_be_visible()
        await expect(page.locator(".door")).to_have_count(0)
        await page.get_by_label(prompt).fill(key)
        await page.keyboard.press("Enter")
    await expect(page.locator(".door")).to_contain_text("not serving")
    await expect(page.locator("form")).to_be_hidden()

    # A proxy says this only to a page that it has served under a name which it does not know.
    refusal = {"error": {"message": "that is not a name of this host"}}
    await page.route("**/status*", lambda route: route.fulfill(status=403, json=refusal))
    await expect(page.get_by_role("alert")).to_contain_text("refuses this page: that is not a name")
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_large_cluster_has_its_trouble_first_even_in_a_narrow_window(rig, visit):
    page = await visit(await rig.pd())
    await page.set_viewport_size({"width": 360, "height": 800})
    status = large_cluster.status()
    await page.route("**/status*", lambda route: route.fulfill(json=status))
    await page.reload()
    await expect(page.locator(".findings li")).to_have_text(large_cluster.FINDINGS)
    names = await page.locator(".member > .line > .name").all_inner_texts()
    assert (len(names), names[:2]) == (128, [large_cluster.OUT, large_cluster.SLOW])
    await expect(page.get_by_text("down: connection refused")).to_be_visible()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await page.unroute_all(behavior="ignoreErrors")


async def test_the_front_doors_and_one_that_differs(rig, store, visit):
    a, _ = await start_doors(rig, store.flags, (*store.flags, "--preempt"))
    page = await visit(a)
    await expect(page.locator(".doors")).to_contain_text(f"store {store.url}reachable")
    await expect(page.locator(".front-door", has_text="this one")).to_contain_text(f":{a.port}")
    await expect(page.locator(".front-door", has_not_text="this one")).to_contain_text("preempt")
    await expect(page.locator(".findings")).to_contain_text("other settings than this one: preempt")


async def test_tenants_and_a_suspension(rig, pd_with_tenants, visit):
    page = await visit(pd_with_tenants)
    await page.get_by_label("admin-key").fill((rig.state_dir / "admin-key").read_text().strip())
    await page.keyboard.press("Enter")
    chat, batch = (page.locator(".tenant").nth(at).locator("td:not(.filler)") for at in (0, 1))
    none = "\N{EN DASH}"
    await expect(chat).to_have_text(f"chat high 1 1 0 0 {none} simulated 3 0 5 {none}".split())
    await expect(batch).to_have_text(["batch", "low", "2.5", "1", "1", "1", "concurrent 1"])
    await expect(page.locator(".recovery")).to_have_text("0 retries · 0 resumes · 1 suspension")
    await expect(page.locator("#fold")).to_have_count(0)


async def test_first_tokens_by_tenant_and_the_keys_of_a_rotation(rig, pd_in_a_rotation, visit):
    page = await visit(pd_in_a_rotation)
    await page.get_by_label("admin-key").fill((rig.state_dir / "admin-key").read_text().strip())
    await page.keyboard.press("Enter")
    await expect(page.locator(".key")).to_have_text(["chatold0never", "chatnew0never"])
    await pd_in_a_rotation.send_both()
    await expect(page.locator(".first-token")).to_have_text([re.compile(r"s · p99 \d")] * 2)
    await expect(page.locator(".key")).to_have_text([re.compile("chatold1.* ago"), "chatnew0never"])
    for width in (1201, 360):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_many_tenants_are_folded_and_a_stuck_usage_log_is_told(rig, visit):
    pd = await rig.pd()
    page = await visit(pd)
    await expect(page.locator(".door")).to_be_visible()
    await expect(page.locator(".tenants, .recovery")).to_have_count(0)
    status = await pd.status() | many_tenants.status()
    await page.route("**/status*", lambda route: route.fulfill(json=status))
    await expect(page.locator(".tenant .name")).to_have_text(many_tenants.BUSIEST)
    await expect(page.locator(".rest")).to_have_text(many_tenants.REST)
    await expect(page.locator("li span")).to_have_text(many_tenants.NOTICES)
    folded = page.locator("tr", has_text="3 more models").locator("td:not(.filler)")
    await expect(folded).to_have_text(["3 more models", *many_tenants.MORE_MODELS[1:]])
    await expect(page.locator("main b")).to_have_count(0)
    for width in (1201, 1050, 360):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
    for button, count in (("Show all", 1000), ("Show the busiest", 8)):
        await page.locator("#fold", has_text=button).click()
        await expect(page.locator(".tenant")).to_have_count(count)
    await page.unroute_all(behavior="ignoreErrors")


async def test_refused_hosts_and_an_unsaved_state_are_shown(rig, visit):
    pd = await rig.pd()
    page = await visit(pd)
    refusal = {"port": "--register-port", "seconds_ago": 1, "cure": "add --allow-network"}
    refused = [refusal | {"host": f"192.0.2.{count}", "count": count} for count in range(1, 8)]
    status = await pd.status() | {"refused": refused, "state_error": "no space left on device"}
    await page.route("**/status*", lambda route: route.fulfill(json=status))
    await page.reload()
    for text in (
        "Refused 192.0.2.1 at --register-port, once",
        "Refused 192.0.2.5 at --register-port, 5 times",
        "add --allow-network",
        "and 2 more",
        "no space left on device",
    ):
        await expect(page.locator(".findings")).to_contain_text(text)


async def test_the_page_says_which_routes_can_resume(rig, visit):
    pd = (await start_cluster(rig, "nixl", version="0.32")).pd
    await pd.post(b"", "/check")
    text = await (await visit(pd)).locator(".resume").inner_text()
    assert text.startswith(
        "Streams can be resumed on /v1/completions, /v1/chat/completions, /v1/re"
    )
    assert text.endswith("with --enable-scale-out.")
