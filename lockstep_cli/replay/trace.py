"""Reading a trace in Mooncake's JSON lines or Azure's CSV format, or a variation of either."""

import csv
import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep_cli.replay import cells
from proxy_core.errors import StartupError, describe

_MOONCAKE, _AZURE = ("input_length", "output_length"), ("ContextTokens", "GeneratedTokens")
# The key under which a row carries its parse error. `_column` never returns this name.
_COMPLAINT = "?"
# Matches a comment line, unless the line names the columns: some files comment out their header.
_REMARK = re.compile(r"^[ \t]*(?:#|//|```)(?!.*(?:Tokens|_length)\W+\w+(?:Tokens|_length)).*", re.M)
_SPACE = re.compile(r"[\s,]*")

_Fields = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Request:
    """One row of a trace."""

    arrival: float  # in seconds
    prompt_tokens: int
    output_tokens: int
    # One id for each block of the prompt. Prompts with the same prefix start with the same ids.
    blocks: Sequence[int] = ()


def read(path: Path, needs_times: bool) -> list[Request]:
    """The trace's requests in order of arrival. Without `needs_times`, all of them arrive at 0.

    A row that cannot be read raises a StartupError that names its line.
    """
    text, requests, line = _REMARK.sub("", _text_of(path)), [], 0
    if not text.strip():
        raise StartupError(f"{path} is empty")
    try:
        for line, fields in _json_rows(text) if _is_json(text) else _csv_rows(text):  # noqa: B007
            requests.append(_request(fields, needs_times))
    except (ValueError, RecursionError, csv.Error) as error:
        raise StartupError(f"{path}{f', line {line}' if line else ''}: {error}") from None
    if not requests:
        raise StartupError(f"{path} has no requests")
    # Mooncake's timestamps are milliseconds from 0. If they all look like Unix times instead, they
    # were really seconds, so undo the division by 1000.
    if all(int(1000 * request.arrival) in cells.UNIX_SECONDS for request in requests):
        requests = [replace(request, arrival=1000 * request.arrival) for request in requests]
    return sorted(requests, key=lambda request: request.arrival)


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise StartupError(f"cannot read {path}: {describe(error)}") from None
    # Bytes that do not decode can be replaced, because every field that is read is ASCII.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _json_rows(text: str) -> Iterator[tuple[int, _Fields]]:
    """Each JSON object with its line number. An object may span lines, or be in an array."""
    decoder, line, counted = json.JSONDecoder(), 1, 0
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text[start] == "[" and text[end - 1] == "]":
        start, end = start + 1, end - 1
    while (start := _SPACE.match(text, start).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield line, {_COMPLAINT: f"not JSON: {getattr(error, 'msg', error)}"}
            return
        names = row if isinstance(row, dict) else ()
        yield line, {_column(name): row[name] for name in names}


def _csv_rows(text: str) -> Iterator[tuple[int, _Fields]]:
    lines = text.split("\n")
    before, delimiter, columns = _header(lines)
    # Each line is parsed alone, so that a stray quote cannot swallow the rows after it.
    for number, line in enumerate(lines[before:], start=before + 1):
        try:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            yield number, {_COMPLAINT: str(error)}
            continue
        if not "".join(row).strip() or list(map(_column, row)) == columns:
            continue
        fields = dict.fromkeys(columns, "") | dict(zip(columns, map(str.strip, row), strict=False))
        if "".join(row[len(columns) :]).strip():
            fields[_COMPLAINT] = f"it has {len(row)} cells, and the header has {len(columns)}"
        yield number, fields


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Find the header, which may be below a title. Returns its line, delimiter and columns."""
    for number, line in enumerate(lines[:100], start=1):
        for delimiter in ",;\t|":
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [_column(name) for name in row]
            if any(set(map(_column, names)) <= set(columns) for names in (_MOONCAKE, _AZURE)):
                return number, delimiter, columns
    raise ValueError(
        "it is neither JSON lines with input_length and output_length, "
        "nor CSV with a header that has ContextTokens and GeneratedTokens"
    )


@functools.lru_cache(maxsize=64)
def _column(name: str) -> str:
    """A column's name without case or punctuation, so that different spellings match."""
    return re.sub(r"[\W_]", "", name).lower()


def _request(fields: _Fields, needs_times: bool) -> Request:
    if complaint := fields.get(_COMPLAINT):
        raise ValueError(complaint)
    is_mooncake = not any(_column(name) in fields for name in _AZURE)
    names = _MOONCAKE if is_mooncake else _AZURE
    prompt, output = (cells.tokens(name, fields.get(_column(name))) for name in names)
    arrival = cells.seconds(fields.get("timestamp"), is_mooncake) if needs_times else 0.0
    return Request(arrival, prompt, output, cells.block_ids(fields.get("hashids") or []))
