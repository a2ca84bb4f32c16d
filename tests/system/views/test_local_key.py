"""`lockstep` finds the admin key that a proxy on this host has made, and gives it to no other."""

import asyncio

import pytest

from proxy_core.server.operators import KEY_FILE_HEADER, KEY_PROOF_HEADER


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
async def test_every_command_finds_the_key_in_any_state_directory(rig, lockstep, tmp_path, host):
    engine = await rig.sim("decode")
    flags = ("--api-key", "client", "--state-dir", tmp_path / "an öther place")
    pd = await rig.pd("--connector", "none", "--decode", engine.address, *flags)
    dp = await rig.dp(*flags)
    await pd.until_serving()
    door = f"{host}:{pd.port}"
    for command in (
        ("status", door),
        ("status", dp.address),
        ("check", door),
        ("drain", engine.address, "--url", door),
    ):
        result = await lockstep(*command)
        assert result.status == 0, result.err
    assert "answered 401" in (await lockstep("status", door, "--admin-key", "client")).error


async def test_a_server_that_copies_a_proxys_refusal_gets_no_key(rig, lockstep):
    pd = await rig.pd("--api-key", "client")
    refusal, heard = (await pd.ask("GET", "/status", {})).headers, []
    copied = "".join(f"{name}: {refusal[name]}\r\n" for name in (KEY_FILE_HEADER, KEY_PROOF_HEADER))

    async def impostor(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(f"HTTP/1.1 401 X\r\n{copied}content-length: 0\r\n\r\n".encode())
        writer.close()

    async with await asyncio.start_server(impostor, "127.0.0.1", 0) as server:
        result = await lockstep("status", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    [request] = heard
    assert ("answered 401" in result.error, b"Bearer" in request) == (True, False)
    forwarded = await pd.ask("GET", "/status", {"X-Forwarded-For": "192.0.2.1"})
    assert KEY_FILE_HEADER not in forwarded.headers
