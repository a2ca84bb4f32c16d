"""The file in which tenants' usage totals and rate limits outlast a restart.

A change appends one line of JSON with all of that tenant's figures, so its last line counts. A
write therefore costs the same however many tenants there are, and needs no fsync to survive a kill.
"""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from pd_proxy.doors.messages import MOST_WORKERS
from pd_proxy.storage.write_behind import WriteBehind, append_whole
from pd_proxy.tenancy.limits import Bucket
from proxy_core.errors import describe
from proxy_core.state_file import replace_whole
from proxy_core.status import ModelUsage

log = logging.getLogger(__name__)

_MOST_OUTDATED_BYTES = 2**22


class Account(msgspec.Struct):
    """What one tenant has used."""

    version: Literal[1]
    tenant: str
    time: float  # in Unix seconds, since a monotonic clock does not outlast a reboot
    buckets: dict[str, Bucket]
    usage: list[ModelUsage]


def by_model(usages: Iterable[ModelUsage]) -> list[ModelUsage]:
    """Add them up, to one for each model."""
    sums: dict[str, ModelUsage] = {}
    for one in usages:
        total = sums.get(one.model) or ModelUsage(one.model)
        sums[one.model] = ModelUsage(
            one.model,
            total.requests + one.requests,
            total.prompt_tokens + one.prompt_tokens,
            total.cached_tokens + one.cached_tokens,
            total.completion_tokens + one.completion_tokens,
            total.estimated_tokens + one.estimated_tokens,
            total.is_cached_estimated or one.is_cached_estimated,
        )
    return list(sums.values())


def open_ledger(first_path: Path, worker: int, workers: int) -> "Ledger":
    """Each worker has a ledger of its own. The first has that of a door without workers."""
    paths = [first_path.with_suffix(f".{number}.jsonl") for number in range(MOST_WORKERS)]
    if worker:
        return Ledger(paths[worker])
    return Ledger(first_path, filter(os.path.exists, paths[workers:]))


class Ledger:
    """Also keeps the accounts of tenants that the settings lack for now."""

    def __init__(self, path: Path, left_behind: Iterable[Path] = ()) -> None:
        """`left_behind` are the ledgers of workers that the door no longer has."""
        self.path = path
        self.error = ""  # why the latest write failed
        self._lines: dict[str, bytes] = {}  # each tenant's latest
        self._noted: dict[str, Account] = {}  # since the latest write
        self._unwritten: set[str] = set()
        self._size = 0  # of the file, unless someone else has changed it
        self._outdated_bytes = 0
        self._load()
        for other in left_behind:
            self._take_over(other)
        self._writer = WriteBehind("ledger", self._write)

    def account_of(self, tenant: str) -> Account | None:
        line = self._lines.get(tenant)
        return msgspec.json.decode(line, type=Account) if line else None

    def note(self, account: Account) -> None:
        """Its figures are read when it is written, so that many requests share that cost."""
        self._noted[account.tenant] = account
        self._writer.wake()

    def close(self) -> None:
        if not self._writer.finish() or self._unwritten:
            log.warning("tenants' latest usage and limits were never written to %s", self.path)

    def _load(self) -> None:
        try:
            data = self.path.read_bytes()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("cannot read the state file %s: %s", self.path, describe(error))
            return
        faults = []
        for line in filter(str.strip, data.decode("utf-8-sig", "replace").split("\n")):
            try:
                self._lines[msgspec.json.decode(line, type=Account).tenant] = f"{line}\n".encode()
            except (ValueError, RecursionError) as error:
                faults.append(error)
        if faults:
            log.warning("ignoring %d lines of %s: %s", len(faults), self.path, faults[0])
        self._size = len(data) if data.endswith(b"\n") else -1
        self._outdated_bytes = len(data) - sum(map(len, self._lines.values()))

    def _take_over(self, path: Path) -> None:
        (other := Ledger(path)).close()
        for name in other._lines:
            accounts = list(filter(None, (self.account_of(name), other.account_of(name))))
            usage = by_model(usage for account in accounts for usage in account.usage)
            latest = msgspec.structs.replace(max(accounts, key=lambda one: one.time), usage=usage)
            self._noted[name] = latest
        if self._noted and self._write():
            path.unlink()

    def _write(self) -> bool:
        # The event loop goes on adding accounts, and only this thread takes them out.
        for _ in range(len(self._noted)):
            name, account = self._noted.popitem()
            self._lines[name] = msgspec.json.encode(account) + b"\n"
            self._unwritten.add(name)
        try:
            if self._unwritten:
                self._write_lines_of(self._unwritten)
        except OSError as error:
            if (why := describe(error)) != self.error:
                cost = "until it can be, a restart would forget tenants' latest usage and limits"
                log.warning("the state file %s cannot be written: %s; %s", self.path, why, cost)
            self.error = why
            return False
        self._unwritten.clear()
        self.error = ""
        return True

    def _write_lines_of(self, names: set[str]) -> None:
        data = b"".join([self._lines[name] for name in names])
        is_tidy = self._outdated_bytes < _MOST_OUTDATED_BYTES
        if is_tidy and append_whole(self.path, data, only_at=self._size):
            self._size += len(data)
            self._outdated_bytes += len(data)
        else:
            replace_whole(self.path, data := b"".join(list(self._lines.values())))
            self._size, self._outdated_bytes = len(data), 0
