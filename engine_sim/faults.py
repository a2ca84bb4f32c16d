"""Scripted misbehaviour. docs/simulator.md lists the kinds."""

from typing import Literal

import msgspec


class Fault(msgspec.Struct, forbid_unknown_fields=True):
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
    ]
    times: int = 1  # -1 is until cleared
    after_tokens: int = 0
    status: int = 500
    seconds: float = 0.0
    target: Literal["requests", "idle_requests"] = "requests"


class Script:
    def __init__(self) -> None:
        self._faults: list[Fault] = []

    def add(self, fault: Fault) -> None:
        self._faults.append(fault)

    def clear(self) -> None:
        self._faults.clear()

    @property
    def unhealthy(self) -> bool:
        return any(fault.kind == "unhealthy" for fault in self._faults)

    def next_for(self, target: str) -> Fault | None:
        for fault in self._faults:
            if fault.times and fault.target == target and fault.kind != "unhealthy":
                fault.times -= 1
                return fault
        return None
