"""Finding the top-level fields of a client's JSON, within limits. No I/O.

The parser skips a value without building objects for it. So a value that we only forward may have
any shape, unless it has millions of items. Tighter limits apply to what we do build or read: the
number of fields, the length of their names, and the size of a few values.
"""

import re

import msgspec

from proxy_core.errors import ProxyError

Fields = dict[str, msgspec.Raw]
Json = bytes | bytearray | msgspec.Raw

# vLLM's largest request type has about a hundred fields.
MOST_FIELDS = 256
LONGEST_NAME = 256
# A body of millions of tiny values is slow to parse. We count items by commas and opening
# brackets. Those inside strings count too, because each stands for at least one token either way.
MOST_ITEMS = 2**22
_OTHER_BYTES = bytes(set(range(256)) - set(b",[{"))
# A DP proxy must accept any body that a PD proxy accepted, plus the fields that the PD proxy added.
_ADDED_BY_A_FRONT_DOOR = 16
_NUMBERS = (
    *("n", "best_of", "seed"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
)
LARGEST_VALUES = {
    **dict.fromkeys(("model", "stream_options", "thinking", *_NUMBERS), 2**12),
    "lora_path": 2**16,
    **dict.fromkeys(("stop", "stop_sequences", "vllm_xargs"), 2**20),
}
# JavaScript leaves half of a surrogate pair when it cuts a string inside an emoji. We look for
# that ourselves, because msgspec only says that the input is "truncated".
_HALF_A_CHARACTER = re.compile(rb"\\u(?<!\\\\u)(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f]))")
_LARGEST_SEARCHED = 2**22


class _Name:
    """A field's name. msgspec calls our hook for each key of this type, and the hook can raise."""

    text: str


class _LimitedDecoder:
    """Splits a JSON object into raw fields, and stops at too many fields or too long a name.

    All requests share one, because building a decoder costs more than decoding a small body.
    """

    def __init__(self) -> None:
        self._decoder = msgspec.json.Decoder(dict[_Name, msgspec.Raw], dec_hook=self._take_name)
        self._what, self._most, self._count = "", 0, 0

    def decode(self, data: Json, what: str, most: int) -> Fields:
        self._what, self._most, self._count = what, most, 0
        return {name.text: value for name, value in self._decoder.decode(data).items()}

    def _take_name(self, _: type, text: str) -> _Name:
        self._count += 1
        if self._count > self._most:
            raise ProxyError(400, f"{self._what} is over the limit of {self._most} fields")
        if len(text) > LONGEST_NAME:
            limit = f"the limit of {LONGEST_NAME} characters"
            raise ProxyError(400, f"a field's name in {self._what} is over {limit}")
        name = _Name()
        name.text = text
        return name


_DECODER = _LimitedDecoder()


def count_items(part: bytes | bytearray) -> int:
    return len(part.translate(None, _OTHER_BYTES))


def read_fields(data: Json, forwarded: bool) -> Fields:
    """Split a body into raw fields, or raise a 400. A `forwarded` body comes from a PD proxy."""
    most = MOST_FIELDS + _ADDED_BY_A_FRONT_DOOR if forwarded else MOST_FIELDS
    fields = _read_object(data, "the request body", most)
    for name, value in fields.items():
        if name in LARGEST_VALUES and len(value) > LARGEST_VALUES[name]:
            raise ProxyError(400, f"{name} is over the limit of {LARGEST_VALUES[name]} bytes", name)
    # The PD proxy reads the fields of vllm_xargs, so they need the same limits.
    if (extras := fields.get("vllm_xargs")) and bytes(memoryview(extras)[:1]) == b"{":
        _read_object(extras, "vllm_xargs", MOST_FIELDS)
    return fields


def _read_object(data: Json, what: str, most: int) -> Fields:
    # JSON that parsed earlier can fail here, because the nesting limit depends on our stack depth.
    try:
        return _DECODER.decode(data, what, most)
    except ProxyError as error:
        # The traceback would keep the field's name in memory, and it may be as large as the body.
        raise error.with_traceback(None) from None
    except msgspec.ValidationError:
        raise ProxyError(400, f"{what} must be a JSON object") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        half = len(data) <= _LARGEST_SEARCHED and _HALF_A_CHARACTER.search(data)
        why = f"{half[0].decode()} is half of a surrogate pair" if half else str(error)
        raise ProxyError(400, f"{what} is not valid JSON: {why}") from None
    except RecursionError:
        raise ProxyError(400, f"{what}'s JSON is nested too deeply") from None
