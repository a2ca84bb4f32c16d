import gzip
import itertools
import json
import random

import pytest

from lockstep_cli.cli import main
from lockstep_cli.replay.trace import Request, read

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 18:15:46.5000000,1374,44\n2023-11-16 18:15:48.0000000,396,109\n"
ROWS = [
    {"timestamp": 0, "input_length": 1374, "output_length": 44, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 396, "output_length": 109, "hash_ids": [0]},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def replay(saved, capsys):
    def run(rows, *flags):
        assert main(["replay", str(saved(lines(rows))), "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        AZURE.replace(",", ";").replace(".", ",").replace("1374", "1.374"),
        AZURE.replace("1374", '"1,374"').replace(",44", ", 44.0"),
        "Our traffic, in µs\n\n".encode("cp1252") + AZURE.lower().encode() + b",,\n",
        HEADER + "\n".join(reversed(AZURE.splitlines()[1:])),
        AZURE.replace("2023-11-16", "16/11/2023", 1).replace("2023-11-16", "16 Nov 2023"),
        f"# {HEADER}1700158546.5,1374,44\n# a remark\n1700158548000,396,109",
        f"```json\n// Tuesday\n{lines(ROWS)}```",
        lines(ROWS),
        lines(row | {"timestamp": 1.7e9 + row["timestamp"] / 1000} for row in ROWS),
        lines(row | {"timestamp": 17 * 10**14 + row["timestamp"] * 1000} for row in ROWS),
        AZURE.replace("2023-11-16 18:15:46.5000000", "11/16/2023 6:15:46.5 PM"),
        AZURE.replace("Tokens\n", "Tokens,Note\n").replace("44\n", '44,"open\n'),
        json.dumps(ROWS, indent=2),
        gzip.compress(lines(ROWS).encode(), mtime=0),
    ],
    ids=itertools.count(),
)
def test_a_trace_as_people_save_it(saved, content):
    first, second = read(saved(content), needs_times=True).requests
    assert second.arrival - first.arrival == pytest.approx(1.5)
    assert [(one.prompt_tokens, one.output_tokens) for one in (first, second)] == [
        (1374, 44),
        (396, 109),
    ]


def test_with_a_rate_no_times_are_needed(saved):
    trace = read(saved("GeneratedTokens,ContextTokens\n5,9\n"), False)
    assert trace.requests == [Request(0, 9, 5, [])]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            AZURE + "\n2023-11-16 18:15:49,many,1\n",
            "line 5: ContextTokens is 'many'",
        ),
        (AZURE + "2023-11-16 18:15:49,12\n", "line 4: GeneratedTokens is missing"),
        (AZURE + "2023-11-16 18:15:49,1,374,44\n", "line 4: it has 4 cells"),
        (AZURE + "01/02/2024 18:15,1,1\n", "line 4: the timestamp is '01/02/2024 18:15'"),
        (lines(ROWS) + '{"timestamp": 3,\n' + lines(ROWS), "line 3: not JSON"),
        (
            lines([*ROWS, ROWS[0] | {"output_length": -1}]),
            "line 3: output_length is -1",
        ),
        (lines([ROWS[0] | {"hash_ids": 7}]), "line 1: hash_ids is 7"),
        (lines([ROWS[0]] * 2), "have the same time: give --rate"),
        (HEADER + "45246.76,1,1\n", "line 2: the timestamp is '45246.76'"),
        (AZURE.replace("396", "396.000"), "line 3: ContextTokens is 396.000, which could be 396"),
        (lines([*ROWS, ROWS[0] | {"timestamp": 1e308}]), "line 3: the timestamp is"),
        (lines(ROWS) + "[" * 10**5 + "\n{}", "line 3: not JSON"),
        ("\n", "is empty"),
        (HEADER, "has no requests"),
        ("a,b\n1,2\n", "neither JSON lines"),
    ],
    ids=itertools.count(),
)
def test_a_bad_row_is_named(saved, capsys, content, complaint):
    assert main(["replay", str(saved(content))]) == 1
    assert complaint in capsys.readouterr().err


def test_the_cost_model_on_one_request(replay):
    row = {"timestamp": 0, "input_length": 1000, "output_length": 3}
    result = replay([row], "--groups", 1, "--ranks", 2, "--step-ms", 10, "--token-us", 10)
    assert (result["simulated"], result["prefill"]) == (True, {})
    for figures in result["decode"].values():
        assert figures["mean_tpot_ms"] == pytest.approx(20.01)
        assert figures["barrier_idle_share"] == pytest.approx(10.01 / 2 / 20.01)


@pytest.mark.parametrize("limit", [("--kv-capacity", 1500), ("--max-per-rank", 1)])
def test_a_request_waits_for_room(replay, limit):
    rows = [{"timestamp": at, "input_length": 1000, "output_length": 100} for at in (0, 200)]
    result = replay(rows, "--groups", 1, "--ranks", 1, "--step-ms", 10, "--token-us", 0, *limit)
    assert result["decode"]["barrier"]["p99_wait_s"] == pytest.approx(0.8)


def test_the_policies_rank_as_the_docs_say(replay):
    draw, rows = random.Random(1), []
    for _ in range(2500):
        user, blocks = draw.randrange(600), min(200, 2 + round(draw.lognormvariate(2.5, 1)))
        ids = [0, *range(1000 * user + 1, 1000 * user + blocks)]
        rows.append(
            {"input_length": 512 * blocks, "output_length": draw.randint(9, 600), "hash_ids": ids}
        )
    result = replay(rows, "--rate", 32, "--cache-blocks", 1000)
    names = ["round-robin", "least-requests", "least-tokens", "barrier"]
    means = [result["decode"][name]["mean_tpot_ms"] for name in names]
    assert list(result["decode"])[:4] == names
    assert means == sorted(means, reverse=True)
    assert means[3] < 0.85 * means[2]
    prefix = result["prefill"]["prefix"]
    assert (
        prefix["hit_rate"]
        > 0.9 * result["pooled_hit_rate"]
        > 2 * result["prefill"]["round-robin"]["hit_rate"]
    )
    assert prefix["most_work"] < 1.15


def test_a_repeat_finds_nothing_cached(replay):
    assert replay(ROWS[:1], "--repeat", 3, "--rate", 1)["pooled_hit_rate"] == 0


def test_tables_and_a_plot(saved, capsys, tmp_path):
    assert main(["replay", str(saved(lines(ROWS))), "--plot", str(tmp_path / "plot.png")]) == 0
    printed = capsys.readouterr()
    assert all(words in printed.out for words in ("simulated", "barrier", "Hit rate"))
    assert "simulating decode, barrier" in printed.err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_hash_ids_of_another_size_are_pointed_out(saved, capsys):
    row = {"input_length": 1600, "output_length": 1, "hash_ids": list(range(100))}
    assert main(["replay", str(saved(lines([row]))), "--rate", "1"]) == 0
    assert "about 16 tokens, and not 512" in capsys.readouterr().err
