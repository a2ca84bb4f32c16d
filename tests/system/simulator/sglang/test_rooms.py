"""The hand-off by rooms, and the mistakes that it must punish."""

import asyncio
import sys

import pytest

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Client
from tests.support.waiting import until
from tests.system.simulator.sglang.legs import GENERATE, booked, both, pair, stat

PERU = question(COMPLETIONS, "Peru")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
async def test_a_hand_off_gives_the_right_text(rig, path, stream):
    prefiller, decoder = engines = await pair(rig, dp_size=2)
    body = question(path, "Peru", stream=stream) | booked(prefiller, 7)
    prefilled, decoded = await both(engines, body, path)
    assert prefilled.texts == [right_answer(path, "Peru", 1)]
    assert decoded.texts == [right_answer(path, "Peru")]
    assert prefiller.routes.calls[-1].rank == 1
    assert stat(decoder, "prompt_tokens_computed") == 0


async def test_a_decoder_answers_from_whatever_is_in_its_room(rig):
    prefiller, decoder = await pair(rig)
    room = booked(prefiller, 1)
    prefill = prefiller.client.posting(PERU | room)
    answer = await decoder.client.post(question(COMPLETIONS, "France") | room)
    assert answer.texts == [right_text("Peru", 6)]
    await prefill


async def test_the_fake_host_gives_nonsense(rig):
    _, decoder = await pair(rig)
    answer = await decoder.client.post(PERU | {"bootstrap_host": "2.2.2.2", "bootstrap_room": 1})
    assert answer.texts != [right_text("Peru", 6)]


async def test_lists_count_rooms_up_and_reuse_shows(rig):
    prefiller, decoder = engines = await pair(rig, dp_size=2)
    body = {"text": ["Peru", "Chile"], "sampling_params": {"max_new_tokens": 3}}
    _, answer = await both(engines, body | booked(prefiller, 10), GENERATE)
    assert [one["text"] for one in answer.json] == [right_text("Peru", 3), right_text("Chile", 3)]
    assert not rig.rooms_used_twice()
    await both(engines, PERU | booked(prefiller, 11))
    assert (rig.rooms_used_twice(), stat(decoder, "rooms_reused")) == ({11}, 1)


async def test_a_prefill_waits_for_its_decoder_and_closing_it_frees_nobody(rig):
    prefiller, decoder = await pair(rig)
    body = PERU | {"stream": True} | booked(prefiller, 1)
    prefill = prefiller.client.posting(body)
    await until(lambda: stat(prefiller, "rooms_waiting"))
    assert stat(prefiller, "tokens") == 0
    prefill.cancel()
    await until(lambda: not stat(prefiller, "open"))
    head = asyncio.ensure_future(rig.http.post(decoder.client.url + COMPLETIONS, json=body))
    await until(lambda: decoder.rooms.prefillers)
    assert decoder.rooms.waiting == [1]
    assert not head.done()
    head.cancel()


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES, GENERATE])
async def test_the_other_routes_send_their_head_while_they_wait(rig, path):
    prefiller, decoder = await pair(rig)
    body = {"text": "Peru", "stream": True} if path == GENERATE else question(path, "a", 6, True)
    url = decoder.client.url + path
    async with rig.http.post(url, json=body | booked(prefiller, 1)) as response:
        await until(lambda: decoder.rooms.prefillers)
        await prefiller.stop()
        rest = await response.read()
    signs = {MESSAGES: b"event: error", RESPONSES: b"response.failed", GENERATE: b'_code":500'}
    assert response.status == 200
    assert signs[path] in rest


async def test_legs_never_meet_at_the_wrong_port(rig):
    prefiller, _ = engines = await pair(rig, room_timeout=0.1)
    wrong = booked(prefiller, 1) | {"bootstrap_port": prefiller.port}
    answers = await both(engines, PERU | wrong)
    assert [(one.status, one.json["type"]) for one in answers] == [(500, "500")] * 2


async def test_a_prefill_pinned_to_another_rank_must_say_so(rig):
    prefiller, _ = engines = await pair(rig, dp_size=2)
    pinned = PERU | {"routed_dp_rank": 1}
    refused = await prefiller.client.post(pinned | booked(prefiller, 2))
    assert "follow_bootstrap_room conflict" in refused.json["message"]
    _, answer = await both(engines, pinned | booked(prefiller, 4) | {"disagg_prefill_dp_rank": 1})
    assert answer.texts == [right_text("Peru", 6)]


async def test_a_decoder_reports_the_prefillers_cache_and_has_none(rig):
    prefiller, decoder = engines = await pair(rig)
    body = question(COMPLETIONS, words(40))
    answers = [(await both(engines, body | booked(prefiller, room)))[1] for room in (1, 2)]
    assert [answer.cached_tokens for answer in answers] == [0, 32]
    assert stat(decoder, "prompt_tokens_moved") == 80


async def test_the_legs_can_be_in_different_processes(rig):
    port, bootstrap_port = free_port(), free_port()
    flags = ("--stock", "--connector", "sglang", "--ranks", 0, "--prefill-port", port)
    command = (sys.executable, "-m", "lockstep_cli", "sim", *flags, "--kv-port", bootstrap_port)
    decoder = await rig.sim("decode", connector="sglang")
    async with LocalCluster() as cluster:
        await cluster.wait_until(cluster.start("simulator", command, port), "/ready")
        prefiller = Client(rig.http, port)
        told = (await prefiller.get("/server_info")).json["disaggregation_bootstrap_port"]
        body = PERU | {"bootstrap_host": "127.0.0.1", "bootstrap_port": told, "bootstrap_room": 5}
        _, answer = await asyncio.gather(prefiller.post(body), decoder.client.post(body))
    assert answer.texts == [right_text("Peru", 6)]
