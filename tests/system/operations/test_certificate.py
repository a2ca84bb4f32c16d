import asyncio
import signal
import ssl

import pytest
import trustme

from lockstep_cli.local_cluster import LocalCluster
from tests.support.waiting import until


@pytest.mark.parametrize("kind", ["pd", "dp"])
async def test_a_reload_serves_a_renewed_certificate_and_a_bad_one_changes_nothing(tmp_path, kind):
    authority, path, trust = trustme.CA(), tmp_path / "server.pem", ssl.create_default_context()
    authority.configure_trust(trust)

    def issue(name):
        authority.issue_cert("127.0.0.1", name).private_key_and_cert_chain_pem.write_to_path(path)

    async def serves(name):
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", proxy.port, ssl=trust)
        except ConnectionError:
            return False
        names = writer.get_extra_info("peercert")["subjectAltName"]
        writer.transport.abort()
        return ("DNS", name) in names

    async def reload():
        async with cluster.http.post(f"https://{proxy.address}/reload", ssl=trust) as answer:
            return answer.status, await answer.text()

    issue("first")
    async with LocalCluster() as cluster:
        flags = ("--ssl-certfile", path)
        proxy = cluster.pd_proxy(*flags) if kind == "pd" else cluster.dp_proxy(None, *flags)
        await until(lambda: serves("first"), 60)
        issue("second")
        assert (await reload())[0] == 200
        assert await serves("second")
        path.write_text("half written")
        status, said = await reload()
        assert (status, "cannot load the certificate" in said) == (400, True)
        assert await serves("second")
        issue("third")
        proxy.process.send_signal(signal.SIGHUP)
        await until(lambda: serves("third"))
