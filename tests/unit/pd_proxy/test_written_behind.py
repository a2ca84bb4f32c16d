"""The ledger and the line files, on disks that misbehave."""

import threading

import pytest

from pd_proxy.storage import write_behind
from pd_proxy.storage.line_file import LineFile
from pd_proxy.tenancy.ledger import Account, Ledger
from proxy_core.errors import StartupError
from proxy_core.status import ModelUsage


def test_the_ledger_stays_small_and_keeps_each_tenants_latest(tmp_path):
    path = tmp_path / "ledger"
    for requests in range(12):
        ledger = Ledger(path)
        if not requests:
            ledger.note(Account(1, "quiet", 0, {}, []))
        ledger.note(Account(1, "busy", 0, {}, [ModelUsage("m" * 2**20, requests)]))
        ledger.close()
    ledger = Ledger(path)
    ledger.close()
    assert path.stat().st_size < 6 * 2**20
    assert ledger.account_of("quiet")
    assert ledger.account_of("busy").usage[0].requests == 11


def test_lines_for_a_disk_that_hangs_go_to_the_spare_file(tmp_path, monkeypatch):
    monkeypatch.setattr(write_behind, "_LAST_WRITE_SECONDS", 2)
    monkeypatch.setattr(LineFile, "_write_some", lambda _: threading.Event().wait())
    spare = tmp_path / "spare"
    with (
        pytest.raises(StartupError, match="its disk does not answer"),
        LineFile(tmp_path / "log", "--usage-log", spare) as lines,
    ):
        lines.add({"n": 1})
    assert spare.read_text() == '{"n":1}\n'
