"""Faults that a test can inject into an engine. docs/simulator.md lists the kinds."""

import asyncio
from collections.abc import Callable
from typing import Literal

import msgspec

# These faults affect the whole engine, so they are never assigned to a request.
_OF_THE_ENGINE = ("unhealthy", "lost_announcement", "stuck")
_PROBES_OF = {"requests": "probes", "render": "render_probes"}


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    """One injected fault, as it is posted to /sim/faults."""

    kind: Literal[
        "refuse",
        "delay",
        "hang",
        "cut",
        "error_event",
        "recomputed",
        "abort",
        "unhealthy",
        "no_kv_params",
        "end_of_text",
        "no_signal",
        "repeat_signal",
        "lost_announcement",
        "stuck",
        "late_read",
    ]
    times: int = 1  # -1 repeats the fault until the faults are cleared
    after_tokens: int = 0
    after_events: int | None = None  # counts a stream's events, in place of `after_tokens`
    status: int = 500
    seconds: float = 0.0
    target: Literal["requests", "idle_requests", "probes", "derender", "render", "adapters"] = (
        "requests"
    )

    def hits(self, target: str) -> bool:
        # A test counts on a limited fault to reach its own requests. A lasting one is a broken
        # engine, which fails a probe too.
        return target == self.target or (self.times < 0 and target == _PROBES_OF.get(self.target))

    def __post_init__(self) -> None:
        if self.after_events is not None and self.kind not in ("cut", "hang", "delay"):
            raise ValueError("after_events applies only to cut, hang and delay")
        makes_no_tokens = self.target in ("derender", "render", "adapters")
        if makes_no_tokens and self.kind not in ("refuse", "cut", "hang", "delay"):
            raise ValueError(f"the {self.target} route can only refuse, cut, hang or delay")


class Script:
    """Holds an engine's injected faults, and hands each out to the requests or steps it hits."""

    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self.not_stuck = asyncio.Event()
        self.not_stuck.set()

    def add(self, fault: Fault) -> None:
        self._faults.append(fault)
        if fault.kind == "stuck":
            self.not_stuck.clear()

    def clear(self) -> None:
        self._faults.clear()
        self.not_stuck.set()

    @property
    def unhealthy(self) -> bool:
        return any(fault.kind == "unhealthy" for fault in self._faults)

    def loses_announcement(self) -> bool:
        return self._spend(lambda fault: fault.kind == "lost_announcement") is not None

    def next_for(self, target: str) -> Fault | None:
        return self._spend(lambda fault: fault.hits(target) and fault.kind not in _OF_THE_ENGINE)

    def _spend(self, applies: Callable[[Fault], bool]) -> Fault | None:
        for fault in self._faults:
            if fault.times and applies(fault):
                fault.times -= 1
                return fault
        return None
