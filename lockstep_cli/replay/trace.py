"""Reading a trace, which has either a row for each request or a row for each conversation."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, sub
from pathlib import Path

from lockstep_cli.replay import cells, rows
from lockstep_cli.replay.rows import AZURE, MOONCAKE, Fields, column
from pd_proxy.trace_file import VERSION
from proxy_core.errors import StartupError

# A file may have been rotated or gzipped, but a backup copy is left out.
_NAME = re.compile(r"[^.].*\.(json|jsonl|csv)([-.][-\d]+)?(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Request:
    """One request of a trace. Times are in seconds."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    # An id for each block of the prompt, in runs. Prompts with the same start have the same ids.
    blocks: Sequence[range] = ()
    block_tokens: float | None = None  # if the trace says how many one id stands for
    duration: float = 0
    think_time: float = 0  # since the end of its conversation's request before it


@dataclass
class Trace:
    """One of the two lists is empty."""

    requests: list[Request] = field(default_factory=list)  # in order of arrival
    conversations: list[list[Request]] = field(default_factory=list)


def read(path: Path, needs_times: bool, time_unit: str | None = None) -> Trace:
    """Read a file, or a folder of them. Without `needs_times`, all requests arrive at 0."""
    reader = _Reader(needs_times, time_unit)
    for file in _files_in(path) if path.is_dir() else [path]:
        rows.read(file, reader.take)
    requests, conversations = reader.trace.requests, reader.trace.conversations
    if requests and conversations:
        raise StartupError(f"{path} has both conversations and single requests")
    if not (requests or conversations):
        raise StartupError(f"{path} has no requests")
    # Mooncake's timestamps are milliseconds from 0. If they all look like Unix times instead, they
    # were really seconds, so undo the division by 1000.
    if not time_unit and all(int(1000 * one.arrival) in cells.UNIX_SECONDS for one in requests):
        requests = [replace(request, arrival=1000 * request.arrival) for request in requests]
    return Trace(sorted(requests, key=attrgetter("arrival")), conversations)


def _files_in(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.iterdir()) if _NAME.fullmatch(file.name)]
    if not files:
        raise StartupError(f"{folder} has no .json, .jsonl or .csv file")
    return files


class _Reader:
    """Collects rows. It numbers blocks as they first appear, so that a prompt is a few runs."""

    def __init__(self, needs_times: bool, time_unit: str | None) -> None:
        self.trace = Trace()
        self._needs_times, self._time_unit = needs_times, time_unit
        self._next_number = itertools.count().__next__
        self._numbers: dict[int, int] = defaultdict(self._next_number)

    def take(self, fields: Fields) -> None:
        if isinstance(version := fields.get("version"), int) and version > VERSION:
            raise ValueError(f"it has version {version}, which needs a later release of Lockstep")
        if version and self._time_unit not in (None, "ms"):
            raise ValueError("a recorded trace is in milliseconds: leave --time-unit out")
        if not any(column(name) in fields for name in ("requests", *MOONCAKE, *AZURE)):
            raise ValueError('it has neither "input_length", "ContextTokens" nor "requests"')
        if "requests" not in fields:
            self.trace.requests.append(self._request(fields))
        elif conversation := self._conversation(fields):
            self.trace.conversations.append(conversation)

    def _request(self, fields: Fields) -> Request:
        is_mooncake = not any(column(name) in fields for name in AZURE)
        names = MOONCAKE if is_mooncake else AZURE
        prompt, output = (cells.tokens(name, fields.get(column(name))) for name in names)
        arrival = 0.0
        if self._needs_times:
            arrival = cells.seconds(fields.get("timestamp"), is_mooncake, self._time_unit)
        blocks = _runs(fields.get("hashids"), self._numbers)
        duration = cells.amount("duration_ms", fields.get("durationms")) or 0
        return Request(arrival, prompt, output, blocks, _block_size(fields), duration / 1000)

    def _conversation(self, fields: Fields) -> list[Request]:
        is_global = fields.get("hashidscope") == "global"
        numbers = self._numbers if is_global else defaultdict(self._next_number)
        block_tokens, requests, ended = _block_size(fields), [], None
        for position, turn in enumerate(_turns(fields["requests"]), start=1):
            try:
                prompt, output = (
                    cells.tokens(f'"{name}"', turn.get(name)) for name in ("in", "out")
                )
                at, duration, think_time = (
                    cells.amount(name, turn.get(column(name)))
                    for name in ("t", "api_time", "think_time")
                )
                blocks = _runs(turn.get("hashids"), numbers)
            except ValueError as error:
                raise ValueError(f"request {position}: {error}") from None
            if think_time is None:
                think_time = 0 if at is None or ended is None else at - ended
            ended = None if at is None else at + (duration or 0)
            requests.append(Request(0, prompt, output, blocks, block_tokens, 0, max(0, think_time)))
        return requests


def _turns(requests: object) -> Iterator[Fields]:
    """A sub-agent's requests take the place of its entry, since its parent waits for it."""
    if not isinstance(requests, list) or not all(isinstance(one, dict) for one in requests):
        raise ValueError(f"requests is {requests!r:.60}, which is not a list of objects")
    for request in ({column(name): one[name] for name in one} for one in requests):
        is_sub_agent = "requests" in request or request.get("type") == "subagent"
        yield from _turns(request.get("requests") or []) if is_sub_agent else [request]


def _block_size(fields: Fields) -> float | None:
    size = cells.amount("block_size", fields.get("blocksize"))
    if size is not None and size <= 0:
        raise ValueError(f"block_size is {size:g}, which is not a number of tokens")
    return size


def _runs(hash_ids: object, numbers: dict[int, int]) -> list[range]:
    ids = list(map(numbers.__getitem__, cells.block_ids(hash_ids or [])))
    jumps = itertools.compress(itertools.count(1), map((1).__ne__, map(sub, ids[1:], ids)))
    edges = itertools.pairwise([0, *jumps, len(ids)]) if ids else ()
    return [range(ids[start], ids[stop - 1] + 1) for start, stop in edges]
