"""A browser must not become a web page's way into a proxy that has no API key."""

import pytest

from tests.support.mock_engine import decoded
from tests.support.rig import bearer

BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}
BODY = b'{"prompt": "hi"}'


@pytest.fixture(params=["pd", "dp"])
def start(request, rig):
    async def start(*flags):
        engine = await rig.mock(decoded)
        if request.param == "pd":
            proxy = await rig.pd("--connector", "none", "--decode", engine.address, *flags)
        else:
            proxy = await rig.dp("--rank", engine.address, *flags)
        await proxy.until_serving()
        proxy.engine = engine
        return proxy

    return start


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded"])
async def test_another_site_cannot_post(start, kind):
    proxy = await start()
    for origin in ("https://evil.example", "null", "http://127.0.0.1:1", "http://localhost"):
        answer = await proxy.post(BODY, headers={"Origin": origin, "Content-Type": kind})
        assert (answer.status, "--api-key" in answer.error) == (403, True)
    assert not proxy.engine.requests
    assert (await proxy.post(BODY, headers={"Content-Type": kind})).status == 200


@pytest.mark.parametrize(
    ("host", "more"),
    [
        ("127.0.0.1", {}),
        ("127.0.0.1", BROWSER | {"X-Forwarded-For": "127.0.0.1"}),
        ("0.0.0.0", BROWSER),
        ("0.0.0.0", BROWSER | {"User-Agent": "curl/8"}),
    ],
)
async def test_a_name_that_has_come_to_resolve_to_loopback_gets_nothing(start, host, more):
    proxy = await start("--host", host)
    for name in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example"):
        page = {"Host": f"{name}:{proxy.port}"} | more
        for path in ("/status", "/metrics", "/v1/models", "//status/"):
            assert (await proxy.ask("GET", path, page)).status == 403
        page |= {"Origin": f"http://{page['Host']}", "X-Request-Id": "forged"}
        assert (await proxy.post(BODY, headers=page)).status == 403
        assert (await proxy.ask("GET", "/health", page)).status == 200
    assert not proxy.engine.requests


@pytest.mark.parametrize(
    ("host", "headers"),
    [
        ("127.0.0.1", {"Host": "localhost:9000"} | BROWSER),
        ("127.0.0.1", {"Host": "[::1]:9000", "Origin": "http://[::1]:9000"} | BROWSER),
        ("127.0.0.1", {"Host": "host.docker.internal:10001"}),
        ("127.0.0.1", {"Host": "lockstep"}),
        ("127.0.0.1", {"Host": "llm.example.com", "X-Forwarded-For": "192.0.2.1"} | BROWSER),
        ("127.0.0.1", {"Origin": "https://chat.example.com", "Sec-Fetch-Site": "same-origin"}),
        ("127.0.0.1", {"Sec-Fetch-Mode": "cors", "Accept-Language": "*"}),  # Node's fetch
        ("0.0.0.0", {"Host": "front-door.llm:10001"}),
        ("0.0.0.0", {"Host": "front-door.llm.svc.cluster.local:10001"} | BROWSER),
    ],
    ids=str,
)
async def test_tunnels_reverse_proxies_and_service_names_work(start, host, headers):
    proxy = await start("--host", host)
    assert (await proxy.post(BODY, headers=headers)).status == 200
    assert (await proxy.ask("GET", "/status", headers)).status == 200


async def test_a_key_is_enough_under_any_name(start):
    proxy = await start("--api-key", "k")
    page = {"Host": "llm.example.com", "Origin": "app://notes"} | BROWSER
    assert (await proxy.post(BODY, headers=page | bearer("k"))).status == 200
    assert (await proxy.post(BODY, headers=page)).status == 401


@pytest.mark.parametrize("allowed", ["https://chat.example.com", "*"])
async def test_an_allowed_page_reaches_the_ranks_but_no_admin_route(rig, allowed):
    rank = await rig.mock(decoded)
    pd = await rig.pd("--connector", "none", "--link", "http", "--allowed-origins", allowed)
    await rig.dp("--rank", rank.address, pd=pd)
    await pd.until_serving()
    page = {"Origin": "https://chat.example.com", "Sec-Fetch-Site": "cross-site"} | BROWSER
    answer = await pd.post(BODY, "/v1//completions", page)
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, page["Origin"])
    assert (await pd.post(BODY, "/pause", page)).status == 403


async def test_a_dp_proxy_serves_a_router_that_passes_an_origin_on(rig):
    dp = await rig.dp("--rank", (await rig.mock(decoded)).address)
    await dp.until_serving()
    headers = {"Origin": "https://chat.example.com", "X-Request-Id": "a"}
    assert (await dp.post(BODY, headers=headers)).status == 200
