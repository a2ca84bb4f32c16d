"""The manual against the parsers."""

import re
from pathlib import Path

import pytest

from dp_proxy import settings as dp
from pd_proxy.config import settings as pd
from tests.support import reference
from tests.support.reference import subcommand

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")


def section(page, *headings):
    text = (ROOT / "docs" / page).read_text()
    parts = re.split(r"^#{2,3} (.*)\n", text, flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    return "".join(sections[heading] for heading in headings) if headings else text


def flags_of(parser):
    flags = {flag for action in parser._actions for flag in action.option_strings}
    return flags - {"-h", "--help", "--version"}


def listed(text):
    """Each flag in a table's first column, with its row's second."""
    rows = [line.split("|")[1:3] for line in text.splitlines() if line.startswith("| `--")]
    return {flag: second for first, second in rows for flag in FLAG.findall(first)}


def test_the_tables_of_flags_are_up_to_date():
    text = "".join(page.read_text() for page in reference.PAGES)
    assert text == reference.regenerate(text), "docs/reference.md is stale: run `make reference`"


@pytest.mark.parametrize(("settings", "heading"), [(pd, "pd-proxy"), (dp, "dp-proxy")])
def test_the_reference_has_every_flag_of_a_proxy_with_its_default(settings, heading):
    flags = settings.make_flags()
    rows = listed(section("reference.md", "Both proxies", heading))
    assert rows.keys() <= flags_of(flags.parser)
    old_flags = FLAG.findall(section("connectors.md", "Moving over from an example proxy"))
    old_flags += [flag.removesuffix("s") for flag in old_flags]
    assert flags_of(flags.parser) - rows.keys() <= set(old_flags if settings is pd else ())
    for flag, cell in rows.items():
        default = flags.options[flag[2:].replace("-", "_")].default
        if isinstance(default, str) and default != "no":
            assert default == cell.strip(), flag


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("join", section("reference.md", "lockstep join")),
        ("status", section("reference.md", "lockstep status")),
        ("drain", section("reference.md", "lockstep drain")),
        ("replay", section("replay.md")),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_the_manual_has_every_flag_of_a_subcommand(name, text):
    assert listed(text).keys() == flags_of(subcommand(name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ], link
