"""A body of any shape is refused by a limit that is named, or fits where text of its size does."""

import asyncio
import json

import pytest
import zmq

from benchmarks.limits import SHAPES
from lockstep_cli.local_cluster import free_port
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.fields import MOST_FIELDS, MOST_ITEMS
from proxy_core.link import records
from tests.support.mock_engine import decoded, prefilled
from tests.support.rig import CHAT, COMPLETIONS

MIB = 2**20


def keys(count):
    return {f"k{number}": 0 for number in range(count)}


async def test_each_limit_is_named_in_a_400(path):
    for body, cause in [
        (keys(2000), "fields"),
        (b'{"a":0' + b',"a":0' * 2000 + b"}", "fields"),
        ({"k" * 257: 0}, "256 characters"),
        ({"vllm_xargs": keys(257)}, "vllm_xargs is over the limit of 256 fields"),
        ({"model": "m" * 5000}, "model is over the limit of 4096 bytes"),
        (b'{"n":%b}' % (b"1" * 5000), "n is over the limit of 4096 bytes"),
        ({"stop": ["s" * MIB]}, "stop is over the limit of 1048576 bytes"),
        (b'{"prompt":[%b1]}' % (b"1," * (3 * MOST_ITEMS // 2)), "commas and opening brackets"),
    ]:
        answer = await path.front.post(body)
        assert answer.status == 400
        assert cause in answer.error
    assert path.engine.requests == []


async def test_what_a_front_door_adds_takes_no_request_over_a_limit(path):
    path.engine.answer = decoded
    headers = {f"x-{number}": "1" for number in range(249)}
    reader, writer = await asyncio.open_connection("127.0.0.1", path.front.port)
    body = json.dumps(keys(MOST_FIELDS)).encode()
    headers |= {"host": "x", "content-length": len(body), **dict.fromkeys("abcde", 1)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"POST {COMPLETIONS} HTTP/1.1\r\n{lines}\r\n".encode() + body)
    assert (await reader.readline()).split()[1] == b"200"
    writer.close()


async def test_what_agents_send_is_within_the_limits(path):
    path.engine.answer = decoded
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in keys(30)}}
    tools = [{"function": {"name": f"t{number}", "parameters": schema}} for number in range(500)]
    messages = [{"role": "user", "content": [{"type": "text", "text": "a, b " * 100}]}] * 10_000
    for route, body in [
        (CHAT, {"messages": messages, "tools": tools, "logit_bias": keys(100_000)}),
        (COMPLETIONS, {"prompt": list(range(10**6))}),
        (COMPLETIONS, {"prompt": ["a"] * 5000}),
    ]:
        assert (await path.front.post(json.dumps(body).encode(), route)).status == 200
        assert (await path.engine.next_request()).json.items() >= body.items()


@pytest.mark.parametrize("kind", ["pd", "dp"])
async def test_every_shape_fits_under_a_memory_cap(real, kind):
    size = 8 * MIB
    proxy = await real(kind, spare_memory=10 * size)
    for name, shape in SHAPES.items():
        answer = await proxy.post(shape.make(size), shape.path)
        assert answer.status in (200, 400), (name, answer.body)
        proxy.decoder.requests.clear()


@pytest.mark.parametrize("name", ["n=32, split", "n=32, 250 fields"])
async def test_the_parts_of_a_split_request_share_its_bytes(real, name):
    proxy = await real("pd", "--connector", "ascend-simple", spare_memory=32 * MIB)
    answer = await proxy.post(SHAPES[name].make(2 * MIB))
    assert len(answer.texts) == 32


async def test_a_body_counts_at_its_size_in_utf8(rig):
    engine = await rig.mock()
    pd = await rig.pd("--prefill", (await rig.mock(prefilled)).address, "--decode", engine.address)
    await pd.until_serving()
    text = json.dumps({"prompt": "語" * 100_000}, ensure_ascii=False)
    posting = pd.posting(text.encode("utf-16"))
    request = await engine.next_request()
    assert (await pd.status())["buffered_bytes"] == len(text.encode())
    assert request.json["prompt"] == "語" * 100_000
    decoded(request)
    await posting


async def test_the_link_takes_no_more_than_was_announced(rig):
    port = free_port()
    await rig.dp("--rank", (await rig.mock()).address, "--link-port", port)
    dealer = rig.peer(zmq.DEALER, f"127.0.0.1:{port}").socket
    opening = records.Open(1, COMPLETIONS.encode(), [], 2)
    await dealer.send(records.encode([opening, records.Data(1, b"{}" + b" " * 1000)]))
    [failure] = records.decode(await asyncio.wait_for(dealer.recv_multipart(), 10))
    assert failure.status == 400


def test_a_changed_body_is_a_whole_body():
    original = RequestBody.parse(b'{"model": "m", "prompt": "%b", "n": 2}' % (b"a" * 50_000))
    body = original.changed({"seed": 1}, drop=["n"]).changed({"model": "other"})
    assert json.loads(body.data) == {"model": "other", "prompt": "a" * 50_000, "seed": 1}
    assert (body.size, body.model, original.model) == (len(body.data), "other", "m")
    assert b"".join(body.whole()) == body.data
    assert (original.read("model", bytes), body.read("model", bytes)) == (b'"m"', b'"other"')


@pytest.mark.parametrize("after", [b'"}', b' and more text than a pair"}', rb'\u0041"}'])
def test_half_a_character_is_named_wherever_it_is(after):
    with pytest.raises(ProxyError, match=r"\\ud83e is half"):
        RequestBody.parse(b'{"a":"' + rb"\ud83d\ude00" * 100 + rb"\ud83e" + after)
