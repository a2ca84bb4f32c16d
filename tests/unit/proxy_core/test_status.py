"""The schema of /status, and the page and the docs, which name its keys without importing it."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from proxy_core.observe.recent import ChartData, RecentWindow, Totals, history
from proxy_core.status import (
    DeploymentStatus,
    DoorStatus,
    DpStatus,
    Finding,
    MemberStatus,
    ModelUsage,
    PdStatus,
    Phases,
    RankStatus,
    Recent,
    Recovery,
    RouteResume,
    Status,
    TenantStatus,
    decode_status,
)

ROOT = Path(__file__).parents[3]
SCRIPT = (ROOT / "pd_proxy/report/page.html").read_text().partition("<script>")[2]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def keys(struct):
    return set(struct.__struct_encode_fields__)


def keys_within(info):
    """The keys of a type, and of every struct inside it."""
    if isinstance(info, inspect.StructType):
        return keys(info.cls).union(*(keys_within(field.type) for field in info.fields))
    if isinstance(info, inspect.UnionType):
        return set().union(*map(keys_within, info.types))
    return keys_within(info.item_type) if isinstance(info, inspect.ListType) else set()


PD_KEYS, DP_KEYS = (keys_within(inspect.type_info(kind)) for kind in (PdStatus, DpStatus))


def table_after(words):
    """The cells of each row of the reference's table that follows these words."""
    table = REFERENCE.split(f"{words}\n\n")[1].partition("\n\n")[0]
    return [row.split("|")[1:3] for row in table.splitlines()[2:]]


def quoted(text):
    return set(re.findall(r"`(\w+)`", text))


@pytest.mark.parametrize(
    ("variable", "allowed"),
    [
        ("status", keys(PdStatus)),
        ("deployment", keys(DeploymentStatus)),
        ("door", keys(DoorStatus)),
        ("finding", keys(Finding)),
        ("entry", keys(RouteResume)),
        ("recent", keys(Recent)),
        ("phases", keys(Phases)),
        ("recovery", keys(Recovery)),
        ("tenant", keys(TenantStatus)),
        ("usage", keys(ModelUsage) | {"length"}),  # a tenant's `usage` is a list
        ("member", keys(MemberStatus)),
        ("one", keys(MemberStatus)),
        ("rank", keys(RankStatus) | {"name"}),  # the page adds the name itself
    ],
)
def test_the_page_reads_only_keys_of_the_schema(variable, allowed):
    read = set(re.findall(rf"\b{variable}\??\.(\w+)", SCRIPT))
    assert read
    assert read - allowed == set()


def test_the_pages_snake_case_words_are_keys_of_the_schema():
    # The script's own names are in camel case, so this also finds keys that are passed as strings.
    words = set(re.findall(r"\b[a-z]+(?:_[a-z]+)+\b(?!/)", SCRIPT))
    assert words
    assert words - PD_KEYS == set()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("Both proxies report these keys:", keys(Status)),
        ("A PD proxy adds these keys:", keys(PdStatus) - keys(Status)),
        ("A DP proxy adds these keys:", keys(DpStatus) - keys(Status)),
        (
            "Each entry of `members` has these keys:",
            # The paragraph below that table gives the keys that only a rank has.
            keys(MemberStatus) - {"nearly_full", "busy_steps", "idle_steps", "idle_requests"},
        ),
    ],
)
def test_the_reference_has_a_row_for_each_key_and_for_no_other(words, expected):
    assert set().union(*(quoted(key) for key, _ in table_after(words))) == expected


def test_the_docs_name_only_keys_of_the_schema():
    section = REFERENCE.split("### The keys of `/status`")[1].partition("\n### ")[0]
    values = {"pd", "dp", "prefill", "decode", "rank", "flag", "registration", "http", "link"}
    values |= {"hold", "malformed", "oversized", "unknown"}
    text = " ".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    elsewhere = set(re.findall(r"`(\w+)`\s+in\s+(?:the\s+\w+\s+proxy's\s+)?`/status`", text))
    assert elsewhere
    assert (quoted(section) - values | elsewhere) - PD_KEYS - DP_KEYS == set()


def test_a_key_that_does_not_apply_is_absent_but_a_missing_figure_is_null():
    status = DpStatus(serving=True, members=[MemberStatus(address="a:1", state="up")])
    answer = msgspec.to_builtins(status)
    [member] = answer["members"]
    assert not member.keys() & {"dp_rank", "kv_address", "hand_offs", "group", "ranks"}
    assert member["recent_ms"] is answer["group"] is answer["recent"]["phases_ms"] is None


def test_the_history_covers_two_minutes_however_long_the_proxy_has_run():
    chart = ChartData(window := RecentWindow())
    for tick in range(4001):
        window.note_totals(totals := Totals(tick / 4, tick, 0, 0, 0))
        chart.note(totals)
    figures = history([chart.past(now=1000)])
    assert [past.seconds_ago for past in figures] == list(range(118, -1, -2))
    assert {past.requests_per_second for past in figures} == {4}


@pytest.mark.parametrize(("proxy", "kind"), [("pd", PdStatus), ("dp", DpStatus), ("new", PdStatus)])
def test_the_status_of_a_newer_proxy_can_be_read(proxy, kind):
    member = {"address": "a:1", "state": "warming", "dp_rank": 0, "new": [1]}
    answer = {"proxy": proxy, "serving": True, "members": [member], "recent": {"new": "x"}}
    status = decode_status(json.dumps(answer).encode())
    assert type(status) is kind
    assert [(one.name, one.state) for one in status.members] == [("a:1/0", "warming")]
