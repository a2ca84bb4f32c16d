"""The front door's log line explains what went wrong on real engines."""

import asyncio
import json
import os
import signal

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client
from tests.support.waiting import until
from tests.vllm.engines import START_SECONDS, metric, start_engine, story

pytestmark = pytest.mark.asyncio(loop_scope="session")

FLAGS = "--connector", "none", "--log-format", "json"


async def line_of(pd, answer):
    def lines():
        logged = [json.loads(line) for line in pd.log.read_text().splitlines()]
        ended = [line for line in logged if "status" in line]
        return [line for line in ended if line["request_id"] == answer.headers["x-request-id"]]

    [line] = await until(lines)
    return line


async def test_a_prompt_that_is_too_long(single):
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy(*FLAGS, "--decode", single.address)
        await cluster.wait_until(pd)
        front_door = Client(cluster.http, pd.port)
        for path in (COMPLETIONS, CHAT, MESSAGES, RESPONSES):
            for is_streamed in (False, True):
                body = question(path, story("smuggler") * 12, 4, is_streamed, "smol")
                line = await line_of(pd, await front_door.post(body, path))
                assert (line["status"], line["error"]) == (400, "prompt_too_long"), line
                assert (line["model"], line["via"]) == ("smol", [f"decode {single.address}"])
        assert "smuggler" not in pd.log.read_text()


async def test_a_decoder_that_is_killed(single):
    async with LocalCluster() as cluster:
        doomed = start_engine(cluster, "decoder")
        await cluster.wait_until(doomed, seconds=START_SECONDS)
        pd = cluster.pd_proxy(*FLAGS, "--decode", doomed.address)
        await cluster.wait_until(pd)
        front_door, engine = (Client(cluster.http, one.port) for one in (pd, doomed))
        stream = question(COMPLETIONS, "A smuggler", 300, True, "smol") | {"ignore_eos": True}
        whole = question(COMPLETIONS, "A smuggler", 300, False, "smol") | {"ignore_eos": True}
        bodies = stream, stream | {"presence_penalty": 1}, whole
        postings = [front_door.posting(body) for body in bodies]

        async def all_are_under_way():
            running = await metric([engine], "num_requests_running")
            return running == len(bodies) and await metric([engine], "generation_tokens_total") > 30

        await until(all_are_under_way, seconds=120)
        await front_door.post({"type": "decode", "instances": single.address}, "/instances/add")
        await front_door.until_members({doomed.address: "up", single.address: "up"})
        os.killpg(doomed.process.pid, signal.SIGKILL)
        lines = [await line_of(pd, answer) for answer in await asyncio.gather(*postings)]

        decisions = [[one["decision"] for one in line["decisions"]] for line in lines]
        assert decisions == [["resumed"], ["not_resumed"], ["retried"]], lines
        resumed, cut, retried = lines
        assert cut["decisions"][0]["why"] == "it sets `presence_penalty`"
        assert (cut["status"], cut["error"]) == (502, "died")
        for line in (resumed, retried):
            assert (line["status"], line["completion_tokens"]) == (200, 300)
            assert line["via"] == [f"decode {doomed.address}", f"decode {single.address}"]
            assert doomed.address in line["decisions"][0]["why"]
        assert "smuggler" not in pd.log.read_text()
