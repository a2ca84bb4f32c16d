"""The form in which flags and admin routes name an endpoint."""

import re
from dataclasses import dataclass

from registry.address import Address
from registry.messages import MAX_DP_SIZE

# Matches the start of an option that belongs to the address before it.
OPTION = r"(?:dp|kv|revision)="
_LABEL = re.compile(r"[^\s,]{1,100}")


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    address: Address
    dp_size: int = 1
    kv_address: Address | None = None
    revision: str = ""

    @classmethod
    def parse(cls, text: str) -> "EndpointSpec":
        """Read `ADDRESS[,dp=N][,kv=HOST:PORT][,revision=LABEL]`. Raises ValueError."""
        address, *options = text.split(",")
        dp_size, kv_address, revision = 1, None, ""
        for option in options:
            name, _, value = option.strip().partition("=")
            if name == "kv":
                kv_address = Address.parse_without_path(value)
            elif name == "revision":
                if not (_LABEL.fullmatch(revision := value) and value.isprintable()):
                    raise ValueError("a revision is a label of 1 to 100 characters, with no space")
            elif name != "dp":
                raise ValueError(
                    f"{option!r} is not dp=N or kv=HOST:PORT or revision=LABEL; "
                    "for more engines, repeat the flag"
                )
            elif not value.isdecimal() or not 1 <= (dp_size := int(value)) <= MAX_DP_SIZE:
                raise ValueError(f"dp={value} is not a number of ranks from 1 to {MAX_DP_SIZE}")
        return cls(Address.parse(address), dp_size, kv_address, revision)

    def __str__(self) -> str:
        dp_size = self.dp_size if self.dp_size > 1 else None
        options = {"dp": dp_size, "kv": self.kv_address, "revision": self.revision}
        given = (f"{name}={value}" for name, value in options.items() if value)
        return ",".join([str(self.address), *given])
