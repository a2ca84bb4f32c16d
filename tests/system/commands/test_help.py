"""What `--help` shows."""

import re

import pytest

from dp_proxy.cli import main as dp_proxy
from lockstep_cli.cli import main as lockstep
from pd_proxy.cli import main as pd_proxy

PROGRAMS = {"pd-proxy": pd_proxy, "dp-proxy": dp_proxy, "lockstep": lockstep}
SUBCOMMANDS = ("demo", "status", "drain", "sim", "join", "replay")


def help_of(command, capsys):
    program, *words = command.split()
    with pytest.raises(SystemExit, match=r"^0$"):
        PROGRAMS[program]([*words, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [*PROGRAMS, *(f"lockstep {name}" for name in SUBCOMMANDS)])
def test_help_opens_with_a_short_usage_and_an_example(command, capsys):
    text = help_of(command, capsys)
    opening = text.partition("\noptions:")[0]
    assert re.match(rf"usage: {command} .*\n\n", opening)
    assert re.search(rf"^Example.*:\n  .*{command}", opening, re.MULTILINE)
    assert ("ADDRESS" in text) == ("An ADDRESS is" in opening)
    assert "](" not in text, "a Markdown link was left in"


def test_the_example_proxies_flags_come_last(capsys):
    flags = re.findall(r"^  (--[\w-]+)", help_of("pd-proxy", capsys), re.MULTILINE)
    from_the_first_old_flag = flags[flags.index("--prefiller-hosts") :]
    assert all(re.search("prefiller|decoder|p2p", flag) for flag in from_the_first_old_flag)
