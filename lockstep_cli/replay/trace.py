"""Reading a trace, which has either a row for each request or a row for each conversation."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, sub
from pathlib import Path

from lockstep_cli.replay import cells, rows
from lockstep_cli.replay.rows import AZURE, FORMS, MOONCAKE, Fields, column
from pd_proxy.metering.trace_file import VERSION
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
    session: str = ""
    is_timed: bool = False  # `arrival` is the trace's own
    delay: float | None = None  # its `think_time`, if its row states that


@dataclass
class Trace:
    """Only one of the lists has anything."""

    requests: list[Request] = field(default_factory=list)  # in order of arrival
    conversations: list[list[Request]] = field(default_factory=list)
    sessions: list[list[Request]] = field(default_factory=list)  # the rows of each `session_id`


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
    times = (one.arrival for one in requests if one.is_timed)
    if not time_unit and all(int(1000 * time) in cells.UNIX_SECONDS for time in times):
        requests = [replace(request, arrival=1000 * request.arrival) for request in requests]
    if any(one.session for one in requests):
        return Trace(sessions=_sessions(requests))
    return Trace(sorted(requests, key=attrgetter("arrival")), conversations)


def _sessions(requests: list[Request]) -> list[list[Request]]:
    by_id: dict[str | int, list[Request]] = defaultdict(list)
    for number, request in enumerate(requests):
        by_id[request.session or number].append(request)
    return [
        sorted(turns, key=attrgetter("arrival")) if all(one.is_timed for one in turns) else turns
        for turns in by_id.values()
    ]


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
        if not any(column(name) in fields for name in ("requests", MOONCAKE[0], *AZURE)):
            raise ValueError(
                f'it has neither "input_length", "ContextTokens" nor "requests"{FORMS}'
            )
        if "requests" not in fields:
            self.trace.requests.append(self._request(fields))
        elif conversation := self._conversation(fields):
            self.trace.conversations.append(conversation)

    def _request(self, fields: Fields) -> Request:
        is_mooncake = not any(column(name) in fields for name in AZURE)
        names = MOONCAKE if is_mooncake else AZURE
        prompt, output = (cells.tokens(name, fields.get(column(name))) for name in names)
        session = "" if (given := fields.get("sessionid")) is None else str(given)
        stamp = fields.get("timestamp")
        # A conversation's turns may follow one another instead.
        is_timed = self._needs_times and not (session and stamp in (None, ""))
        delay = cells.amount("delay", fields.get("delay")) if session else None
        return Request(
            cells.seconds(stamp, is_mooncake, self._time_unit) if is_timed else 0,
            prompt,
            output,
            _runs(fields.get("hashids"), self._numbers),
            _block_size(fields),
            (cells.amount("duration_ms", fields.get("durationms")) or 0) / 1000,
            session=session,
            is_timed=is_timed,
            delay=delay and delay / cells.UNITS[self._time_unit or "ms"],
        )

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
