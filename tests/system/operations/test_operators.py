"""Who may call the admin routes and read the status, and the key that a proxy makes for that."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from proxy_core.config import admin_key
from proxy_core.server import operators
from proxy_core.server.quart_app import caller_of
from registry.address import Address
from tests.support.rig import bearer

KEYS = "--api-key client --admin-key admin --metrics-key reader"
ADMIN_ROUTES = {
    "pd": ("/reset_prefix_cache", "/instances/add", "/instances/drain", "/reload", "/check"),
    "dp": ("/reset_prefix_cache", "/resume", "/ranks/resume", "/reload"),
}


@pytest.fixture(params=["pd", "dp"])
def start(request, rig):
    async def start(*flags):
        proxy = await getattr(rig, request.param)(*flags)
        proxy.admin_routes = ADMIN_ROUTES[request.param]
        return proxy

    return start


async def access(proxy, headers):
    """Return the status of the admin routes and of the views. A 400 has passed the guard."""
    posts = {(await proxy.ask("POST", path, headers)).status for path in proxy.admin_routes}
    [to_admin] = {200 if status == 400 else status for status in posts}
    [to_view] = {(await proxy.ask("GET", path, headers)).status for path in ("/status", "/metrics")}
    return to_admin, to_view


@pytest.mark.parametrize(
    ("flags", "key", "statuses"),
    [
        ("", None, (200, 200)),
        ("--api-key client", None, (401, 401)),
        ("--api-key client", "client", (401, 401)),
        ("--api-key client", "", (401, 401)),
        ("--admin-key admin", None, (401, 200)),
        ("--metrics-key reader", None, (401, 401)),
        ("--metrics-key reader", "reader", (401, 200)),
        (KEYS, "client", (401, 401)),
        (KEYS, "reader", (401, 200)),
        (KEYS, "admin", (200, 200)),
    ],
)
async def test_what_each_key_opens_on_loopback(start, flags, key, statuses):
    proxy = await start(*flags.split())
    assert await access(proxy, {} if key is None else bearer(key)) == statuses


async def test_the_metrics_key_sends_no_request(start):
    proxy = await start(*KEYS.split())
    assert (await proxy.post(headers=bearer("reader"))).status == 401
    assert (await proxy.ask("GET", "/v1/models", bearer("reader"))).status == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Forwarded": "for=192.0.2.1"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"X-Forwarded-Proto": "https"},
        {"X-Real-IP": "192.0.2.1"},
        {"Via": "1.1 gateway"},
        {"Host": "lockstep"},  # nginx names its upstream, and by default adds nothing
        {"Origin": "http://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
async def test_without_keys_a_forwarded_request_or_a_page_is_no_operator(start, headers):
    assert await access(await start(), headers) == (403, 200)


@pytest.mark.parametrize(("peer", "to_admin"), [("192.0.2.1", 200), ("192.0.2.9", 403)])
async def test_without_keys_only_this_host_is_an_operator(start, monkeypatch, peer, to_admin):
    proxy = await start()
    ends = {"host": peer, "own": Address("192.0.2.1", proxy.port)}
    monkeypatch.setattr(
        operators, "caller_of", lambda one: msgspec.structs.replace(caller_of(one), **ends)
    )
    assert await access(proxy, {"Host": f"192.0.2.1:{proxy.port}"}) == (to_admin, 200)


async def test_a_key_is_made_only_when_needed_and_is_kept(start, rig, caplog):
    path = rig.state_dir / "admin-key"
    await start()
    await start(*KEYS.split())
    assert not path.exists()
    first = await start("--api-key", "client")
    [key] = path.read_text().splitlines()
    assert (path.stat().st_mode & 0o777, len(key)) == (0o600, 64)
    second = await start("--api-key", "client")
    for proxy in (first, second):
        assert await access(proxy, bearer(key) | {"X-Forwarded-For": "192.0.2.1"}) == (200, 200)
    assert key not in caplog.text


def test_proxies_that_start_together_agree_on_the_key(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        for round in range(20):
            path = tmp_path / str(round) / "admin-key"
            keys = set(threads.map(admin_key.read_or_make, [path] * 8, [()] * 8))
            assert (keys, list(path.parent.iterdir())) == ({path.read_text().strip()}, [path])


@pytest.mark.parametrize("content", [None, "", "# none yet\n", "${KEY}\n", "client\n", "a\nb\n"])
async def test_without_a_usable_key_file_no_one_is_an_operator(start, rig, caplog, content):
    if content is None:
        rig.state_dir.write_text("a file in the way")
    else:
        rig.state_dir.mkdir()
        (rig.state_dir / "admin-key").write_text(content)
    proxy = await start("--api-key", "client")
    for key in ("", "client", "a", "${KEY}", "# none yet"):
        assert await access(proxy, bearer(key)) == (401, 401)
    assert (await proxy.post(headers=bearer("client"))).status == 503
    assert "the admin routes are closed" in caplog.text
    await proxy.stop()
    if content is None:
        rig.state_dir.unlink()


@pytest.mark.parametrize(
    ("is_one_host", "flags", "works"),
    [(True, (), True), (False, ("--cluster-key", "shared"), True), (False, (), False)],
)
async def test_a_front_door_controls_nodes_with_made_keys(rig, tmp_path, is_one_host, flags, works):
    rank = await rig.mock(lambda request: request.reply(b""))
    pd = await rig.pd("--connector", "none", "--api-key", "c", "--engine-api-key", "inner", *flags)
    state = ("--state-dir", rig.state_dir if is_one_host else tmp_path / "another-host")
    dp = await rig.dp("--rank", rank.address, "--api-key", "inner", *state, *flags, pd=pd)
    await pd.until_serving()
    answer = await pd.ask("POST", "/reset_prefix_cache")
    assert (answer.json["success"], len(rank.requests)) == (works, works)
    assert works or "same --admin-key" in answer.json["reasons"][dp.url]
