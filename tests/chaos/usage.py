"""Matching each front door's usage log with what its clients got."""

import json
from collections import Counter


def mismatches(door):
    """All its workers and restarts write one file, which has one line for a request."""
    lines = door.usage_log.read_text().split("\n")[:-1] if door.usage_log.exists() else ()
    logged = Counter(json.loads(line)["request_id"] for line in lines)
    faults = {
        "has several lines for": {request_id for request_id, n in logged.items() if n > 1},
        "has no line for": set().union(*(life.answered for life in door.lives)) - set(logged),
        "has lines for strangers:": set(logged).difference(*(life.sent for life in door.lives)),
    }
    return [
        f"the usage log of {door.part.name} {fault} {len(ids)} requests, such as {min(ids)}"
        for fault, ids in faults.items()
        if ids
    ]
