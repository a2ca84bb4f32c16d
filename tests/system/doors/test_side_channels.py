"""Layerwise callbacks and LMCache's reports find the worker that waits for them."""

import asyncio

import valkey

from lockstep_cli.local_cluster import free_port
from tests.support.cluster import stat
from tests.support.doors import start_doors
from tests.support.mock_engine import decoded
from tests.support.replies import question, right_text, words
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.doors.test_salts import engines, lacks_the_store
from tests.system.fleet.parts import all_up

BLOCKS = b'{"remote_host": "the decoder\'s own host", "remote_block_ids": [[3, 4]]}'


async def test_a_callback_through_another_door_shows_the_store_nothing(store, rig):
    prefiller, decoder = await rig.mock(), await rig.mock()
    members = "--prefill", prefiller.address, "--decode", decoder.address
    flags = *store.flags, "--connector", "ascend-layerwise", *members
    balancer = "http://balancer.invalid:80"
    ours, other = await start_doors(rig, *[(*flags, "--advertise", balancer)] * 2)
    await all_up(ours)
    reader = valkey.Valkey("127.0.0.1", store.port).pubsub()
    reader.psubscribe("*")
    assert reader.get_message(timeout=5)

    posting = ours.posting()
    decode = await decoder.next_request()
    path = decode.json["kv_transfer_params"]["metaserver"].removeprefix(balancer)
    name, _, secret = path.rpartition("-")
    assert (await other.post(BLOCKS, f"{name}-{'0' * len(secret)}")).status == 404
    assert (await other.post(BLOCKS, f"{name}-é")).status == 404
    for body in (BLOCKS, b'{"remote_host": "another"}', BLOCKS):
        assert (await other.post(body, path)).json == {"status": "ok"}
    prefill = await prefiller.next_request()
    assert BLOCKS in prefill.body
    prefill.reply({})
    decoded(decode)
    assert (await posting).texts == ["decoded"]

    seen = b"".join(one["data"] for one in iter(reader.get_message, None))
    reader.close()
    assert b"callback" in seen
    assert secret.encode() not in seen
    assert b"own host" not in seen

    # Without the store, a callback must not go to the balancer.
    store.stop()
    await until(lambda: lacks_the_store(ours))
    decoder.answer = decoded
    await ours.post()
    assert decoder.requests[-1].json["kv_transfer_params"]["metaserver"].startswith(ours.url)


async def test_reports_reach_every_door_and_none_waits_long_without_the_store(store, rig):
    ports = free_port(), free_port()
    _, decoder, flags = await engines(rig, "lmcache", telemetry_url=telemetry_url(ports[0]))
    flags += *store.flags, "--handoff-timeout", 600
    _, far = await start_doors(rig, *((*flags, "--telemetry-port", port) for port in ports))
    await all_up(far)
    assert (await far.post(question(COMPLETIONS, text := words(600)))).texts == [
        right_text(text, 6)
    ]
    assert stat([decoder], "prompt_tokens_pulled")[0] >= 512
    store.stop()
    assert (await far.post(question(COMPLETIONS, "b"))).texts == [right_text("b", 6)]
    assert (await far.status())["local_prefills"]["no_report"] == 0


def telemetry_url(port):
    return f"http://127.0.0.1:{port}/api/v1/telemetry"


async def test_siblings_pass_both_on_while_the_store_is_down(store, rig, processes, tmp_path):
    port, lines, decoders = free_port(), ["deployments:"], []
    for connector in ("ascend-layerwise", "lmcache"):
        config = {"model": connector, "telemetry_url": telemetry_url(port)}
        prefiller, decoder, _ = await engines(rig, connector, **config)
        members = f'prefill: ["{prefiller.spec}"], decode: ["{decoder.spec}"]'
        lines.append(f"  {connector}: {{connector: {connector}, {members}}}")
        decoders.append(decoder)
    (path := tmp_path / "fleet.yaml").write_text("\n".join([f"telemetry-port: {port}", *lines]))
    door = await processes.pd("--workers", 2, "--config", path, *store.flags)
    await all_up(door)

    async def both_workers_serve():
        return [(await door.get("/health")).status for _ in range(2)] == [200, 200]

    # A worker that has never read the shared state refuses every request.
    await until(both_workers_serve)
    store.stop()
    texts = [words(300, seed) for seed in "abcde"]
    for model in ("ascend-layerwise", "lmcache"):
        postings = (door.post(question(COMPLETIONS, text, model=model)) for text in texts)
        answers = await asyncio.gather(*postings)
        assert [one.texts for one in answers] == [[right_text(text, 6)] for text in texts]
    assert min(stat(decoders, "prompt_tokens_pulled")) >= 5 * 256
