"""`lockstep replay` with conversations, its search for a size, and traffic that was recorded."""

import itertools
import json
import random
import stat

import pytest

from lockstep_cli.cli import main
from lockstep_cli.replay.sessions import conversations_of, timed
from lockstep_cli.replay.trace import read
from tests.support.cluster import start_cluster
from tests.support.replies import question, words
from tests.support.rig import CHAT
from tests.support.waiting import until

FIXED_STEPS = ("--step-ms", 10, "--token-us", 0)


def turn(tokens, out=10, **fields):
    return {"in": tokens, "out": out, "hash_ids": list(range(1, tokens // 64 + 1)), **fields}


def conversation(*turns, **fields):
    return {"block_size": 64, "hash_id_scope": "local", "requests": turns, **fields}


def agents(count, turns=12):
    draw, rows = random.Random(0), []
    for _ in range(count):
        tokens, requests = draw.lognormvariate(11.2, 0.6), []
        for _ in range(turns):
            tokens += draw.lognormvariate(6.6, 1)
            requests.append(turn(int(tokens), draw.randint(50, 300), think_time=draw.uniform(0, 9)))
        rows.append(conversation(*requests))
    return rows


@pytest.fixture
def replay(tmp_path, capsys):
    def run(rows, *flags, status=0):
        path = rows
        if isinstance(rows, list):
            (path := tmp_path / "trace").write_text("".join(json.dumps(r) + "\n" for r in rows))
        assert main(["replay", str(path), "--json", *map(str, flags)]) == status
        printed = capsys.readouterr()
        run.complaints = printed.err
        return json.loads(printed.out or "null")

    return run


def test_the_model_on_one_conversation(replay):
    rows = [conversation(turn(64_000), turn(64_640, think_time=5))]
    sessions = replay(rows, "--agents", 1, *FIXED_STEPS)["sessions"]
    assert list(sessions) == ["round-robin", "least-tokens", "barrier", "sticky", "auto"]
    first = 64_000 * (1.25e-6 + 1 / 50_000 + 2.8e-6) + 0.01
    second = 64_640 * 1.25e-6 + 640 / 10_000 + 0.01
    assert sessions["sticky"] == pytest.approx(
        {
            "mean_first_token_s": (first + second) / 2,
            "p99_first_token_s": first,
            "mean_tpot_ms": 10,
            "mean_turn_s": (first + second) / 2 + 0.09,
            "hit_rate": 64_000 / 128_640,
            "kv_moved_share": 64_000 / 128_640,
            "local_prefill_share": 0.5,
        }
    )
    assert (sessions["round-robin"]["hit_rate"], sessions["barrier"]["kv_moved_share"]) == (0, 1)


def test_a_local_prefill_stalls_its_whole_group(replay):
    rows = [conversation(turn(64, out=100)), conversation(turn(2000, out=1, think_time=0.5))]
    sticky = replay(rows, "--agents", 2, "--groups", 1, *FIXED_STEPS)["sessions"]["sticky"]
    assert sticky["mean_tpot_ms"] == pytest.approx((101 * 10 + 200) / 101)


def test_auto_has_the_best_of_both(replay):
    sessions = replay(agents(48), "--agents", 32, "--groups", 2, "--prefillers", 3)["sessions"]
    auto, barrier, sticky = (sessions[name] for name in ("auto", "barrier", "sticky"))
    assert auto["mean_first_token_s"] < 0.7 * barrier["mean_first_token_s"]
    assert auto["mean_turn_s"] < min(1.05 * barrier["mean_turn_s"], 0.85 * sticky["mean_turn_s"])


@pytest.mark.parametrize(("scope", "hit_rate"), [("local", 0), ("global", 0.5)])
def test_a_folder_with_a_file_for_each_conversation(replay, tmp_path, scope, hit_rate):
    for name in ("a.json", "b.JSON"):
        row = conversation(turn(6400), hash_id_scope=scope)
        (tmp_path / name).write_text(json.dumps(row, indent=1))
    (tmp_path / "README.md").write_text("About these traces")
    (tmp_path / "a.json.bak").write_text(json.dumps(row))
    (tmp_path / "._a.json").write_bytes(b"\0\5")
    result = replay(tmp_path, "--agents", 1)
    assert (result["conversations"], result["sessions"]["barrier"]["hit_rate"]) == (2, hit_rate)


def test_sub_agents_and_missing_think_times(tmp_path):
    inner = {"type": "subagent", "t": 4, "requests": [turn(128, t=5, api_time=1)]}
    row = conversation(turn(64, t=0, api_time=2), inner, turn(192, t=9, think_time=0.5))
    (path := tmp_path / "a.json").write_text(json.dumps(row))
    [turns] = read(path, needs_times=True).conversations
    assert [(one.prompt_tokens, one.think_time) for one in turns] == [(64, 0), (128, 3), (192, 0.5)]


@pytest.mark.parametrize(
    ("rows", "flags", "complaint"),
    [
        ([conversation(turn(64))], (), "say with --agents how many"),
        ([conversation(turn(64), {"in": 5})], ("--agents", 1), 'request 2: "out" is missing'),
        ([conversation(turn(64, think_time="long"))], ("--agents", 1), "think_time is 'long'"),
        ([{"requests": 7}], ("--agents", 1), "requests is 7"),
        ([conversation()], ("--agents", 1), "has no requests"),
        ([conversation(turn(64))], ("--agents", 1, "--rate", 1), "--rate has no use"),
        ([conversation(turn(64))], ("--decode-policy", "barrier"), "--decode-policy has no use"),
        ([{"about": "these traces"}], (), 'neither "input_length"'),
        ([{"version": 1, "input_length": 1}], ("--time-unit", "s"), "is in milliseconds"),
        ([{"version": 2, "input_length": 1}], (), "needs a later release"),
    ],
)
def test_a_mistake_is_named(replay, rows, flags, complaint):
    replay(rows, *flags, status=1)
    assert complaint in replay.complaints


def test_users_who_share_a_system_prompt_have_a_conversation_each(replay):
    rows = [
        {"timestamp": 9000 * turn + 100 * user, "duration_ms": 2000, "block_size": 256}
        | {"input_length": 3000 + 40 * turn + user, "output_length": 9, "hash_ids": list(range(11))}
        for turn in range(2)
        for user in range(6)
    ]
    assert replay(rows, "--agents", 6)["conversations"] == 6


def test_timestamps_in_seconds(replay):
    rows = [{"timestamp": 1.525 * n, "input_length": 9, "output_length": 9} for n in range(41)]
    assert replay(rows)["seconds"] == pytest.approx(0.061)
    assert "--time-unit" in replay.complaints
    assert replay(rows, "--time-unit", "s")["seconds"] == pytest.approx(61)
    assert "warning" not in replay.complaints


def test_the_search_finds_the_smallest_size_that_meets_the_targets(replay):
    draw = random.Random(0)
    rows = [{"input_length": draw.randint(1, 20_000), "output_length": 50} for _ in range(300)]
    flags = ("--rate", 20, "--ranks", 2)
    targets = ("--target-first-token", 0.4, "--target-tpot-ms", 7, "--decode-policy", "barrier")
    fewest = replay(rows, *flags, *targets, "--prefillers", 1, "--groups", 1)["sizing"]["fewest"]

    def meets(prefillers, groups):
        size = ("--prefillers", prefillers, "--groups", groups, "--both-roles")
        figures = replay(rows, *flags, *size)["sessions"]["barrier"]
        return figures["mean_first_token_s"] <= 0.4 and figures["mean_tpot_ms"] <= 7

    prefillers, groups = fewest["prefillers"], fewest["groups"]
    assert meets(prefillers, groups)
    assert not meets(prefillers - 1, groups)
    assert not meets(prefillers, groups - 1)


def test_targets_that_no_size_meets(replay):
    result = replay(
        agents(4, 2), "--agents", 4, "--target-tpot-ms", 1, "--percentile", 95, status=1
    )
    assert result["sizing"]["fewest"] is None
    assert "no size" in replay.complaints


def test_tables_and_a_plot(tmp_path, capsys):
    (path := tmp_path / "a.json").write_text(json.dumps(agents(2, 2)))
    command = ["replay", str(path), "--agents", "2"]
    assert main([*command, "--plot", str(tmp_path / "plot.png")]) == 0
    assert main([*command, "--target-first-token", "9"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("sticky", "--prefillers 1 --groups 1"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


async def record(rig, path):
    cluster = await start_cluster(rig, "nixl", "--trace-file", path)
    for length in (3000, 3100, 3200):
        for name in ("secret", "private"):
            await cluster.pd.post(question(CHAT, words(length, name), 7, length > 3000), CHAT)
    await cluster.pd.post({"prompt": "refused", "max_tokens": -1})
    await until(lambda: path.read_text().count("\n") >= 6)
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_recorded_traffic_has_no_text_and_can_be_replayed(rig, tmp_path, replay):
    rows = await record(rig, path := tmp_path / "recorded.jsonl")
    assert "secret" not in path.read_text()
    assert not path.stat().st_mode & stat.S_IROTH
    lengths = [(row["version"], row["input_length"], row["output_length"]) for row in rows]
    assert lengths == [(1, length + 2, 7) for length in (3000, 3000, 3100, 3100, 3200, 3200)]
    # Another process has another salt.
    again = await record(rig, tmp_path / "again.jsonl")
    assert not set(rows[0]["hash_ids"]) & set(again[0]["hash_ids"])

    result = replay(path, "--agents", 2)
    assert result["conversations"] == 2
    assert result["sessions"]["sticky"]["hit_rate"] == pytest.approx(6100 / 9300, abs=0.04)
    assert replay(path)["pooled_hit_rate"] == pytest.approx(6100 / 9300, abs=0.04)


# Rows that have a `session_id`.

TURNS, FIRST, NEW, OUT = 12, 8192, 768, 256
PROMPTS = [FIRST + turn * (NEW + OUT) for turn in range(TURNS)]
# Each turn finds the prompt before it in the cache.
TRUE_HIT_RATE = sum(PROMPTS[:-1]) / sum(PROMPTS)


def incremental(count, gap_ms=0):
    """The sessions' rows are interleaved."""
    ids = itertools.count()
    for turn, session in itertools.product(range(TURNS), range(count)):
        tokens, when = (
            (NEW, {"delay": 2500.5}) if turn else (FIRST, {"timestamp": session * gap_ms})
        )
        yield {
            "session_id": session,
            "input_length": tokens,
            "output_length": OUT,
            "hash_ids": [next(ids) for _ in range(0, tokens, 512)],
        } | when


def whole(count, **later):
    for session, (turn, tokens) in itertools.product(range(count), enumerate(PROMPTS)):
        yield {
            "session_id": f"s{session}",
            "input_length": tokens,
            "output_length": OUT,
            "hash_ids": [1000 * session + block for block in range(tokens // 512)],
        } | (later if turn else {})


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (incremental(8), ("--rate", 1)),
        (incremental(8), ("--rate", 1, "--repeat", 2)),
        (incremental(8, gap_ms=3000), ()),
        (whole(8), ("--rate", 1)),
        (whole(8, delay=2500), ("--rate", 1)),
    ],
    ids=["rate", "repeated", "own times", "whole prompts", "whole prompts with delays"],
)
def test_later_turns_find_their_history_in_the_cache(replay, rows, flags):
    result = replay(list(rows), *flags)
    assert result["pooled_hit_rate"] == pytest.approx(TRUE_HIT_RATE)
    assert result["prefill"]["prefix"]["hit_rate"] == pytest.approx(TRUE_HIT_RATE, abs=0.03)
    assert "warning" not in replay.complaints


def test_agents_take_the_sessions(replay):
    result = replay(list(incremental(4)), "--agents", 2)
    assert (result["conversations"], result["requests"]) == (4, 4 * TURNS)
    assert result["sessions"]["sticky"]["hit_rate"] == pytest.approx(TRUE_HIT_RATE)


def test_a_turn_comes_a_delay_after_the_reply_before_it(tmp_path):
    (path := tmp_path / "trace.csv").write_text(
        "\ufeffsession_id,timestamp,delay,input_length,output_length\r\n"
        "a,1000,,700,30\r\nb,2000,,50,5\r\na,,2500,100,40"
    )
    conversations = conversations_of(read(path, True).sessions, 512)
    turns = timed(conversations, None, 0, lambda turn: turn.output_tokens / 10)
    assert [(one.arrival, one.prompt_tokens) for one in turns] == [(1, 700), (2, 50), (6.5, 830)]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        (incremental(2), "begin at the same time: give --rate or --agents"),
        (whole(2), "has no timestamp: give --rate or --agents"),
        (whole(2, delay="soon"), "line 2: delay is 'soon'"),
        ([{"conversations": [{"from": "human", "value": "hi"}]}], "These forms are read"),
        ([{"session_id": "a", "messages": [], "output_length": 9}], "AIPerf's sessions"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_replayed_is_explained(replay, rows, complaint):
    replay(list(rows), status=1)
    assert complaint in replay.complaints


def test_several_front_doors_hit_the_caches_as_one_does(replay):
    rows, flags = agents(8, turns=8), ("--agents", 8, "--max-per-rank", 1)
    one, several = (replay(rows, *flags, "--front-doors", doors) for doors in (1, 3))
    assert (one["front_doors"], several["front_doors"]) == (1, 3)
    assert several["sessions"] != one["sessions"]
    for policy in ("barrier", "sticky", "auto"):
        alone, together = (figures["sessions"][policy] for figures in (one, several))
        assert together["hit_rate"] == pytest.approx(alone["hit_rate"], abs=0.02)
    replay(rows, "--front-doors", 3, status=1)
    assert "--front-doors has no use without --agents" in replay.complaints
