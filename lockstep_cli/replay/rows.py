"""Splitting a trace's file into rows, whether it is JSON or CSV, and however it was saved."""

import csv
import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from proxy_core.errors import StartupError, describe

MOONCAKE, AZURE = ("input_length", "output_length"), ("ContextTokens", "GeneratedTokens")
FORMS = (
    ". These forms are read: pd-proxy's --trace-file; Mooncake's (input_length, output_length, "
    "hash_ids); AIPerf's sessions (those with session_id and delay); Azure's (ContextTokens, "
    "GeneratedTokens); and kv-cache-tester's conversations (requests, with in and out)"
)
# The key under which a row carries its parse error. `column` never returns this name.
_COMPLAINT = "?"
# Matches a comment line, unless the line names the columns: some files comment out their header.
_REMARK = re.compile(r"^[ \t]*(?:#|//|```)(?!.*(?:Tokens|_length)\W+\w+(?:Tokens|_length)).*", re.M)
_SPACE = re.compile(r"[\s,]*")

Fields = Mapping[str, Any]


def read(path: Path, take: Callable[[Fields], None]) -> None:
    """Give each row to `take`. If that raises a ValueError, the StartupError names the line."""
    text, line = _REMARK.sub("", _text_of(path)), 0
    if not text.strip():
        raise StartupError(f"{path} is empty")
    try:
        for line, fields in _json_rows(text) if _is_json(text) else _csv_rows(text):  # noqa: B007
            if complaint := fields.get(_COMPLAINT):
                raise ValueError(complaint)
            take(fields)
    except (ValueError, RecursionError, csv.Error) as error:
        raise StartupError(f"{path}{f', line {line}' if line else ''}: {error}") from None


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


def _json_rows(text: str) -> Iterator[tuple[int, Fields]]:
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
        yield line, {column(name): row[name] for name in names}


def _csv_rows(text: str) -> Iterator[tuple[int, Fields]]:
    lines = text.split("\n")
    before, delimiter, columns = _header(lines)
    # Each line is parsed alone, so that a stray quote cannot swallow the rows after it.
    for number, line in enumerate(lines[before:], start=before + 1):
        try:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            yield number, {_COMPLAINT: str(error)}
            continue
        if not "".join(row).strip() or list(map(column, row)) == columns:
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
            columns = [column(name) for name in row]
            if any(set(map(column, names)) <= set(columns) for names in (MOONCAKE, AZURE)):
                return number, delimiter, columns
    raise ValueError(
        "it is neither JSON lines with input_length and output_length, "
        f"nor CSV with a header that has ContextTokens and GeneratedTokens{FORMS}"
    )


@functools.lru_cache(maxsize=64)
def column(name: str) -> str:
    """A column's name without case or punctuation, so that different spellings match."""
    return re.sub(r"[\W_]", "", name).lower()
