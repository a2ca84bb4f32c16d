"""The form in which flags and admin routes name an endpoint."""

from dataclasses import dataclass

from registry.address import Address
from registry.messages import MAX_DP_SIZE


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    """An endpoint as an operator names it."""

    address: Address
    dp_size: int = 1
    kv_address: Address | None = None

    @classmethod
    def parse(cls, text: str) -> "EndpointSpec":
        """Read `ADDRESS[,dp=N][,kv=HOST:PORT]`. Raises ValueError with the reason."""
        address, *options = text.split(",")
        dp_size, kv_address = 1, None
        for option in options:
            name, _, value = option.strip().partition("=")
            if name == "kv":
                kv_address = Address.parse(value)
            elif name != "dp":
                raise ValueError(
                    f"{option!r} is not dp=N or kv=HOST:PORT; for more engines, repeat the flag"
                )
            elif not value.isdecimal() or not 1 <= (dp_size := int(value)) <= MAX_DP_SIZE:
                raise ValueError(f"dp={value} is not a number of ranks from 1 to {MAX_DP_SIZE}")
        return cls(Address.parse(address), dp_size, kv_address)
