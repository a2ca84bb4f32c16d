"""The ways to name a store, and what a front door does while it cannot use that."""

import sys

import pytest
import trustme

from lockstep_cli.local_cluster import free_port
from pd_proxy.config.configuration import parse
from proxy_core.errors import StartupError
from tests.support.doors import CLUSTER_KEY, running_store
from tests.support.waiting import until

PASSWORD = "hunter2@:"
IN_A_URL = "hunter2%40%3A"


async def door_over(rig, url):
    engine = await rig.sim("decode", connector="none")
    flags = "--connector", "none", "--decode", engine.address, "--cluster-key", CLUSTER_KEY
    return await rig.pd(*flags, "--shared-state", url)


@pytest.mark.parametrize("scheme", ["redis", "valkeys", "unix"])
async def test_each_kind_of_url_reaches_its_store(rig, tmp_path, scheme, caplog):
    authority, tls_port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(own := tmp_path / "own.pem")
    tls = "--tls-port", tls_port, "--tls-cert-file", own, "--tls-key-file", own
    options = {
        "valkeys": (*tls, "--tls-auth-clients", "no"),
        "unix": ("--unixsocket", tmp_path / "s"),
    }.get(scheme, ())
    user = "--user", "door", "on", f">{PASSWORD}", "~lockstep:*", "&lockstep:*"
    rights = "+subscribe", "+publish", "+set", "+pttl", "+del", "+hset", "+hgetall", "+hdel"
    async with running_store(*map(str, (*options, *user, *rights, "+select"))) as store:
        where = {
            "redis": f"127.0.0.1:{store.port}/3",
            "valkeys": f"127.0.0.1:{tls_port}?ssl_ca_certs={trusted}",
            "unix": tmp_path / "s",
        }[scheme]
        door = await door_over(rig, f"{scheme}://door:{IN_A_URL}@{where}")
        await door.until_serving()
        assert (await door.post()).status == 200
        assert "hunter2" not in caplog.text + str(await door.status())
        await door.stop()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--requirepass", "another"), "invalid username-password"), (("--maxmemory", "1"), "memory")],
)
async def test_a_door_that_has_never_had_the_store_does_not_serve_and_says_why(
    rig, caplog, options, cause
):
    async with running_store(*options) as store:
        password = f":{IN_A_URL}@" if "--requirepass" in options else ""
        door = await door_over(rig, f"valkey://{password}127.0.0.1:{store.port}")
        await until(lambda: cause in caplog.text)
        reason = (await door.status())["reason"]
        assert reason.startswith("this front door does not know the shared state yet")
        assert cause in reason
        health = await door.get("/health")
        assert (health.status, (await door.post()).status) == (503, 503)
        assert b"the store is out of reach at valkey://[address]: " in health.body
        assert "hunter2" not in caplog.text + reason
        await door.stop()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shared-state", "valkey://a"], "--shared-state needs --cluster-key"),
        (["--shared-state", "http://:hunter2@a"], "the URL must begin with one of valkey://"),
        (["--workers", "0"], "--workers"),
        (["--workers", "65"], "64 at most"),
    ],
)
def test_a_mistake_in_the_flags_is_named(capsys, flags, cause):
    with pytest.raises(SystemExit):
        parse(flags)
    said = capsys.readouterr().err
    assert cause in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    "url",
    [
        "valkey://a:hunter2/",
        "valkey://:hunter2@a?colour=red",
        "valkey://:hunter2@127.0.0.1:0/db3",
        "valkey://127.0.0.1:0/hunter2@a",
        "valkey://127.0.0.1:0?hunter2=@a&hunter2=b",
        "valkey://:a@127.0.0.1:0#hunter2@a",
    ],
)
async def test_a_url_that_the_client_cannot_read_stops_the_start(rig, url):
    door = await rig.pd("--cluster-key", CLUSTER_KEY, "--shared-state", url, start=False)
    with pytest.raises(StartupError, match="--shared-state: ") as raised:
        await door.start()
    door.task = None
    assert "hunter2" not in str(raised.value)


async def test_a_missing_extra_is_named(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey.asyncio", None)
    door = await rig.pd("--cluster-key", CLUSTER_KEY, "--shared-state", "valkey://a", start=False)
    with pytest.raises(StartupError, match="needs the package valkey"):
        await door.start()
    door.task = None
