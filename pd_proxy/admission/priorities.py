"""What follows from the priorities that the tenants have. No I/O."""

from collections.abc import Sequence

from pd_proxy.admission.claim import Priority


class Priorities:
    """Those of one configuration."""

    def __init__(self, of_tenants: Sequence[int]) -> None:
        # Without tenants, no request is below another.
        self.top = min(of_tenants, default=Priority.NORMAL)
        self.lowest = max(of_tenants, default=Priority.NORMAL)
        self.is_top_shared = of_tenants.count(self.top) > 1
        # Tenants can share by weight only if their requests wait with us.
        top_waits = self.is_top_shared and self.top != Priority.HIGH
        # The highest priority that waits with us unless a rank surely has room.
        self.waits_from = (self.top if top_waits else self.top + 1) if of_tenants else None
