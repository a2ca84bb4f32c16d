"""Real engines are killed in mid-request, and real streams are suspended and moved."""

import json
import os
import signal

import pytest

from tests.sglang.engines import start_engines
from tests.sglang.requests import ANSWER, CALL, COUNTING, GENERATE, ask, output_of
from tests.support.chats import said
from tests.support.replies import Answer, question
from tests.support.rig import CHAT, COMPLETIONS, bearer
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

STRIDE = 1 if os.environ.get("EVERY_CUT") else 6


async def stream_with(cluster, pd, body, path, events, action, headers=None):
    """Do the action once so many events have come, and return the whole answer."""
    async with cluster.http.post(pd.url + path, json=body, headers=headers) as reply:
        start = [await reply.content.readuntil(b"\n\n") for _ in range(events)]
        await action()
        return Answer(reply.status, reply.headers, b"".join(start) + await reply.read())


async def recovery(pd):
    return {name: count for name, count in (await pd.status())["recovery"].items() if count}


async def test_a_prefiller_is_killed(cluster, engines, model, front_door):
    [doomed] = await start_engines(cluster, model, "prefill")
    pd = await front_door(prefill=[doomed, engines.prefiller], decode=[engines.decoder])
    right = said(await engines.plain.client.post(ANSWER, CHAT))
    # It takes the leg and does not run it, so the decoder waits in the room.
    doomed.signal(signal.SIGSTOP)
    streams = [pd.posting(ANSWER, CHAT) for _ in range(2)]
    await pd.until_status(
        lambda status: any(
            one["in_flight"] for one in status["members"] if one["address"] == doomed.address
        )
    )
    await until(engines.decoder.has_requests)
    doomed.kill()
    assert [said(await stream) for stream in streams] == [right, right]
    assert await recovery(pd) == {"retries": 1}

    async def is_empty():
        return not await engines.decoder.has_requests()

    await until(is_empty, seconds=30)


async def test_a_decoder_is_killed(cluster, engines, model, front_door):
    [doomed] = await start_engines(cluster, model, "decode")
    pd = await front_door(prefill=[engines.prefiller], decode=[doomed])
    right = said(await engines.plain.client.post(COUNTING))
    whole_chat = said(await engines.plain.client.post(ANSWER, CHAT))
    in_ids = ask(GENERATE, COUNTING["prompt"], 60, True)
    right_ids = output_of(await engines.plain.client.post(in_ids, GENERATE))
    chats, generated = [], []

    async def kill():
        await pd.post({"type": "decode", "instances": engines.decoder.address}, "/instances/add")
        doomed.kill()

    async def begin_a_chat():
        chats.append(await stream_with(cluster, pd, ANSWER, CHAT, 3, kill))

    async def generate():
        generated.append(await stream_with(cluster, pd, in_ids, GENERATE, 3, begin_a_chat))

    assert said(await stream_with(cluster, pd, COUNTING, COMPLETIONS, 3, generate)) == right
    assert output_of(generated[0]) == right_ids
    error, reasoning, *_ = said(chats[0])
    assert "token ids only at the end" in error
    assert whole_chat[1].startswith(reasoning)
    assert (await recovery(pd))["resumes"] == 2


@pytest.mark.parametrize("way", ["decode", "nodes"])
@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETIONS, COUNTING), (CHAT, ANSWER)], ids=["completion", "chat"]
)
async def test_a_drain_moves_a_stream(
    cluster, engines, second_decoder, front_door, path, body, way
):
    pd = await front_door(prefill=[engines.prefiller], **{way: [engines.decoder, second_decoder]})

    async def drain():
        members = (await pd.status())["members"]
        [busy] = [one["address"] for one in members if one["in_flight"] and one["role"] == "decode"]
        await pd.post({"instances": busy, "move": True}, "/instances/drain")

    answer = await stream_with(cluster, pd, body, path, 3, drain)
    assert said(answer) == said(await engines.plain.client.post(body, path))
    assert await recovery(pd) == {"suspensions": 1}


@pytest.mark.parametrize("connector", ["sglang", "none"])
@pytest.mark.parametrize("body", [ANSWER, CALL], ids=["answer", "call"])
async def test_a_chat_gives_way_at_event_after_event(
    cluster, engines, front_door, tmp_path, body, connector
):
    tenants = {name: {"keys": [name], "priority": name} for name in ("high", "low")}
    (config := tmp_path / "lockstep.yaml").write_text(json.dumps({"tenants": tenants}))
    members = {"prefill": [engines.prefiller], "decode": [engines.decoder]}
    members = members if connector == "sglang" else {"decode": [engines.plain]}
    flags = "--config", config, "--preempt", "--max-per-rank", 1
    pd = await front_door(*flags, connector=connector, **members)
    whole = await engines.plain.client.post(body, CHAT)

    async def overtake():
        other = question(COMPLETIONS, "a", 1, model="smol")
        assert (await pd.post(other, headers=bearer("high"))).status == 200

    for events in range(2, len(whole.events) - 4, STRIDE):
        answer = await stream_with(cluster, pd, body, CHAT, events, overtake, bearer("low"))
        assert said(answer) == said(whole), events
    assert (await recovery(pd))["suspensions"] >= 3
