import pytest

from tests.support.mock_engine import decoded
from tests.support.waiting import settled


@pytest.mark.parametrize(
    ("options", "host", "port"),
    [("", "127.0.0.1", 5710), (",kv=kv.example:7000", "kv.example", 7000)],
)
async def test_the_decoder_is_sent_to_the_prefill_ranks_port(
    start, prefiller, decoder, options, host, port
):
    prefiller.answer = decoder.answer = decoded
    pd = await start("offloading", prefiller_options=",dp=2" + options)
    for rank in range(2):
        await pd.post()
        prefill, decode = prefiller.requests[rank], decoder.requests[rank]
        key = {"kv_request_id": prefill.headers["x-request-id"]}
        assert prefill.headers["x-data-parallel-rank"] == str(rank)
        assert "x-data-parallel-rank" not in decode.headers
        assert prefill.json["kv_transfer_params"] == {"remote_decoder": key}
        assert decode.json["kv_transfer_params"] == {
            "remote_prefiller": key | {"remote_host": host, "remote_port": port + rank}
        }


@pytest.mark.parametrize("connector", ["offloading", "offloading-p2p"])
@pytest.mark.parametrize("flags", [[], ["--decoder-first"]])
async def test_only_decoder_first_opens_the_decode_early(
    start, prefiller, decoder, connector, flags
):
    posting = (await start(connector, *flags)).posting()
    prefill = await prefiller.next_request()
    assert ("kv_transfer_params" in prefill.json) == (connector == "offloading")
    assert await settled(lambda: len(decoder.requests)) == len(flags)
    prefill.reply({})
    decoded(await decoder.next_request())
    assert (await posting).texts == ["decoded"]
