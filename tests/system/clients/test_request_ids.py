"""Anthropic's SDK shows the id under which the log has the request."""

import importlib

import pytest

from tests.support.rig import MESSAGES, bearer
from tests.system.clients.sdks import KEY, MODEL, TURNS, options
from tests.system.diagnosis.lines import line_of, lines_of

REQUEST = {"model": MODEL, "messages": TURNS, "max_tokens": 6}


async def test_replies_streams_and_errors(cluster, caplog):
    anthropic = importlib.import_module("anthropic")
    async with anthropic.AsyncAnthropic(**options(anthropic, cluster.pd.url, KEY)) as client:
        message = await client.messages.create(**REQUEST)
        async with client.messages.stream(**REQUEST) as stream:
            await stream.until_done()
        for request_id in (message._request_id, stream.request_id):
            # The DP proxy has a line too.
            assert [line["status"] for line in await lines_of(caplog, request_id, 2)] == [200] * 2

        with pytest.raises(anthropic.NotFoundError) as unknown:
            await client.messages.create(**REQUEST | {"model": "other"})
        (await line_of(caplog, unknown.value.request_id)).has(status=404, model="other")
        with pytest.raises(anthropic.AuthenticationError) as locked_out:
            await client.with_options(api_key="wrong").messages.create(**REQUEST)
        (await line_of(caplog, locked_out.value.request_id)).has(status=401)


async def test_a_web_page_may_read_the_id_and_gets_no_engines_own(rig):
    engine = await rig.mock(lambda request: request.reply({}, 400, extra="request-id: other\r\n"))
    flags = "--connector", "none", "--decode", engine.address, "--api-key", KEY
    pd = await rig.pd(*flags, "--allowed-origins", origin := "https://chat.example.com")
    await pd.until_serving()
    for key, status in ((KEY, 400), ("wrong", 401)):
        answer = await pd.post(REQUEST, MESSAGES, bearer(key) | {"origin": origin})
        assert (answer.status, answer.headers["access-control-expose-headers"]) == (status, "*")
        assert answer.headers["request-id"] == answer.headers["x-request-id"]
