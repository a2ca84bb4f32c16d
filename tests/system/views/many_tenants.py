"""What a status has in addition with a thousand tenants, and a usage log that is stuck."""

MARKUP = "[bold]<b>x"
BUSIEST = ["team-999", MARKUP, *(f"team-{number}" for number in range(993, 999))]
REST = "992 more, with 0 open, 0 queued and 992 refused"
MORE_MODELS = ["3", "6,000", "~3,000", "600", "~21"]
NOTICES = [
    "The usage log is 500,000 lines behind: disk full",
    "The usage log has lost 12 lines since the start",
]


def status():
    tenants = [_tenant(f"team-{number}", [_usage("glm", number)]) for number in range(1, 1000)]
    tenants[-1] |= {
        "priority": "high",
        "usage": [_usage(f"m{n}", n) for n in (1, 2, 3, 9998, 9999)],
    }
    tenants.append(_tenant(MARKUP, []) | {"in_flight": 3})
    usage_log = {"unwritten": 500_000, "dropped": 12, "error": "disk full"}
    return {"tenants": tenants, "usage_log": usage_log}


def _tenant(name, usage):
    counts = {"in_flight": 0, "queued": 0, "suspended": 0, "limited": {"requests": 0, "tokens": 1}}
    return {"name": name, "priority": "normal", "weight": 1, "usage": usage, **counts}


def _usage(model, size):
    return {
        "model": model,
        "requests": 1,
        "prompt_tokens": 1000 * size,
        "cached_tokens": 500 * size,
        "completion_tokens": 100 * size,
        "estimated_tokens": 7,
        "is_cached_estimated": size == 2,
    }
