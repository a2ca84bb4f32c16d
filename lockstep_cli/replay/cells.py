"""Reading one value of a trace. Each function raises a ValueError that says what is wrong."""

import contextlib
import math
import re
from datetime import UTC, datetime

_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f]\d{3})+")
_EITHER_WAY = re.compile(r"\d+\.000")  # 5.000 could mean five or five thousand
_TIME_OF_DAY = re.compile(r"(?<= )(\d\d?)(:[\d:.]+) ?([AP]M)?$")
_MOST_TOKENS = 10**8
UNIX_SECONDS = range(10**9, 10**10)
UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MOST_MILLISECONDS = 10**13
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4})\b")
_NAMED_MONTH = re.compile(r"\d\d?[ -][A-Za-z]{3}[ -]\d{4}")


def tokens(name: str, value: object) -> int:
    if value is None or value == "":
        raise ValueError(f"{name} is missing")
    text = str(value).strip()
    # A count of tokens has no fraction, so the point in 1.234 must separate thousands.
    if isinstance(value, str) and _THOUSANDS.fullmatch(text):
        if _EITHER_WAY.fullmatch(text):
            raise ValueError(f"{name} is {text}, which could be {text[:-4]} too: use plain digits")
        text = re.sub(r"\D", "", text)
    number = _number(text)
    if not (0 <= number <= _MOST_TOKENS and number.is_integer()):
        raise ValueError(f"{name} is {value!r:.60}, which is not a number of tokens")
    return int(number)


def seconds(value: object, is_mooncake: bool, unit: str | None) -> float:
    """Read a timestamp, which is a date or a number, as seconds.

    Without a `unit`, a number is milliseconds in Mooncake's format, and otherwise a Unix time.
    """
    text = str(value).strip()
    # A time can have a fraction, so here a point never separates thousands.
    if _THOUSANDS.fullmatch(text.replace(".", "x")):
        text = re.sub(r"\D", "", text)
    if not math.isfinite(number := _number(text)):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(_TIME_OF_DAY.sub(_in_24_hours, _year_first(text)))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    elif unit and abs(number / UNITS[unit]) < _MOST_MILLISECONDS:
        return number / UNITS[unit]
    elif is_mooncake and abs(number) < _MOST_MILLISECONDS:
        return number / 1000
    elif unix_times := [t for one in UNITS.values() if int(t := number / one) in UNIX_SECONDS]:
        return unix_times[0]
    found = "missing" if value in (None, "") else f"{value!r:.60}"
    raise ValueError(
        f"the timestamp is {found}; write it as 2023-11-16 18:15:46.68 or in "
        f"{'milliseconds' if is_mooncake else 'Unix time'}, or give --time-unit or --rate"
    )


def amount(name: str, value: object) -> float | None:
    """Read a number that a trace may leave out."""
    if value is None or value == "":
        return None
    if not abs(number := _number(str(value))) < _MOST_MILLISECONDS:
        raise ValueError(f"{name} is {value!r:.60}, which is not a number")
    return number


def block_ids(value: object) -> list[int]:
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return value
    ids = re.findall(r"[^\s,;\[\]]+", value) if isinstance(value, str) else value
    if isinstance(ids, list):
        with contextlib.suppress(ValueError):
            return [int(str(one).removesuffix(".0")) for one in ids]
    raise ValueError(f"hash_ids is {value!r:.60}, which is not a list of whole numbers")


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _in_24_hours(time: re.Match[str]) -> str:
    hour = int(time[1]) % 12 + 12 * (time[3] == "PM") if time[3] else int(time[1])
    return f"{hour:02}{time[2]}"


def _year_first(text: str) -> str:
    """Rewrite a spreadsheet's date in ISO order.

    An ambiguous date such as 01/02/2024 keeps its order, so that the caller refuses it.
    """
    if date := _NAMED_MONTH.match(text):
        day = datetime.strptime(date[0].replace("-", " "), "%d %b %Y")
        return f"{day:%Y-%m-%d}{text[date.end() :]}"
    if date := _YEAR_LAST.match(text):
        first, second, rest = int(date[1]), int(date[3]), text[date.end() :]
        if first > 12 or date[2] == "." or first == second:
            return f"{date[4]}-{second:02}-{first:02}{rest}"
        if second > 12:
            return f"{date[4]}-{first:02}-{second:02}{rest}"
    return text.replace("/", "-")
