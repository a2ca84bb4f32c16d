"""Reading a map into a msgspec struct, while ignoring the keys whose values do not fit.

msgspec refuses a whole map for one bad value. We must not, because a peer of another release may
give an optional key another type, and the rest of its message still counts.
"""

import contextlib
import functools
from typing import Any, TypeVar

import msgspec

S = TypeVar("S", bound=msgspec.Struct)


def read_struct(fields: dict[str, Any], struct: type[S], **defaults: object) -> S:
    """A key that is missing or does not fit gets its default, from `defaults` or the struct.

    Raises msgspec.ValidationError if such a key has no default.
    """
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(defaults | fields, struct)
    usable = defaults
    for name, wanted in _field_types(struct):
        if name in fields:
            value = fields[name]
            # Every release has read a boolean as 0 or 1 where a number belongs. msgspec does not.
            if isinstance(value, bool) and wanted is not bool:
                value = int(value)
            with contextlib.suppress(msgspec.ValidationError):
                usable[name] = msgspec.convert(value, wanted)
    return msgspec.convert(usable, struct)


@functools.cache
def _field_types(struct: type[msgspec.Struct]) -> list[tuple[str, Any]]:
    return [(field.name, field.type) for field in msgspec.structs.fields(struct)]
