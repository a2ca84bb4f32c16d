"""Real Claude Code and Codex, against simulated engines. Opt-in: see docs/testing.md."""

import asyncio
import json
import os
import shutil
import signal

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.rig import Client
from tests.support.waiting import until

ENGINE = ("--parser", "streaming", "--vllm-version", "0.36", "--enable-scale-out")
ENGINE += ("--max-model-len", 200_000, "--step-time", 0.08)
NODES, TURNS = 3, 3
CODEX = """\
model_provider = "lockstep"
model_reasoning_effort = "low"
[model_providers.lockstep]
name = "Lockstep"
base_url = "{url}/v1"
env_key = "KEY"
wire_api = "responses"
"""
# The simulated model calls tools at random. Neither client is allowed to change anything.
CLAUDE = ("claude", "-p", "Hello", "--disallowedTools", "Agent", "Workflow")
EXEC = ("codex", "exec", "--skip-git-repo-check", "--sandbox", "read-only", "Hello")
EXEC += ("--disable", "multi_agent")
CLIENTS = {
    "Claude Code": CLAUDE,
    "Claude Code with a thinking budget": (*CLAUDE, "--model", "claude-haiku-4-5-20251001"),
    "Codex": (*EXEC, "--model", "simulated"),
    "Codex in code mode": EXEC,
}


def start_client(cluster, command, pd, home):
    if not (program := shutil.which(command[0], path=os.environ.get("AGENTS_BIN"))):
        pytest.exit("name the clients' folder: make test-agents AGENTS_BIN=/path", returncode=2)
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX.format(url=pd.url))
    settings = {"PATH": os.environ["PATH"], "HOME": home, "KEY": "k", "ANTHROPIC_AUTH_TOKEN": "k"}
    settings |= {"ANTHROPIC_BASE_URL": pd.url, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1}
    only_these = ("env", "-i", *(f"{name}={value}" for name, value in settings.items()))
    return cluster.start("client", (*only_these, program, *command[1:]), cwd=home)


def is_decoding(status):
    return (status["oldest_request"] or {}).get("phase") == "decode"


async def run_turns(command, tmp_path, *flags):
    """Kill a decoder in one turn, and move a node in the next. Return the usage log and counts."""
    log = tmp_path / "usage.jsonl"
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy("--alias", "*=simulated", "--usage-log", log, *flags)
        front_door, ranks = Client(cluster.http, pd.port), {}
        cluster.simulated_prefillers(pd, 1, *ENGINE)
        for _ in range(NODES):
            [node] = cluster.simulated_group(pd, 1, 1, sim_flags=ENGINE)
            ranks[node.address] = cluster.services[-1]
        await cluster.wait_for_members(
            pd, lambda members: [one.state for one in members] == ["up"] * (NODES + 1)
        )
        start_client(cluster, command, pd, tmp_path)

        def lines():
            return [json.loads(line) for line in log.read_text().splitlines()]

        async def node_in_turn(number):
            await until(lambda: len(lines()) >= number, seconds=60)
            await cluster.wait_until(pd, "/status", is_decoding, seconds=30)
            await asyncio.sleep(0.4)  # a few tokens into its reasoning
            [busy] = [one for one in (await front_door.status())["members"] if one["in_flight"]]
            return busy["address"]

        doomed = ranks[await node_in_turn(0)]
        cluster.services.remove(doomed)
        os.killpg(doomed.process.pid, signal.SIGKILL)
        await asyncio.to_thread(doomed.process.wait)
        move = {"instances": await node_in_turn(1), "move": True}
        assert (await front_door.post(move, "/instances/drain")).status == 200
        await until(lambda: len(lines()) >= TURNS, seconds=60)
        return lines()[:TURNS], (await front_door.status())["recovery"]


def has_retried(lines):
    """Each turn adds to the conversation, so a prompt that is no longer has been sent before."""
    prompts = [one["prompt_tokens"] for one in lines]
    return prompts != sorted(set(prompts)) or any(one["status"] != 200 for one in lines)


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_client_never_sees_a_killed_decoder_or_a_move(tmp_path, client):
    lines, recovery = await run_turns(CLIENTS[client], tmp_path)
    assert not has_retried(lines), lines
    assert (recovery["resumes"], recovery["suspensions"]) == (1, 1)


@pytest.mark.parametrize("client", ["Claude Code", "Codex"])
async def test_without_resume_it_has_to_ask_again(tmp_path, client):
    lines, _ = await run_turns(CLIENTS[client], tmp_path, "--max-resumes", 0)
    assert has_retried(lines), lines
