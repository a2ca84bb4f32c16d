"""The status of three deployments whose members would look wrong beside each other's."""

SLOW, REFUSING, DOWN, BROKEN_NODE = "big-2:8200", "small-3:8000", "small-4:8000", "solo-1:10004"


def status():
    lopsided = [_rank("127.0.0.1:1", 90_000), _rank("127.0.0.1:2"), _rank("127.0.0.1:3")]
    half_dead = [_rank("127.0.0.1:1"), _rank("127.0.0.1:2") | {"state": "down"}]
    members = [
        _member("big", "big-0:8200", recent_ms=60.0, version="0.32.0"),
        _member("big", "big-1:8200", recent_ms=60.0, version="0.32.0"),
        _member("big", SLOW, recent_ms=120.0, version="0.32.0", revision="v2"),
        *(_member("small", f"small-{n}:8000", recent_ms=5.0, version="0.31.0") for n in range(3)),
        _member("small", REFUSING, state="down", reason="it refuses our key"),
        _member("small", DOWN, state="down", reason="connection refused"),
        _member("solo", "solo-0:10004", independent=True, ranks=lopsided),
        _member("solo", BROKEN_NODE, independent=True, ranks=half_dead),
    ]
    findings = {
        "big": [_finding("length", f"big-{n}:8200", "it is short", "lengthen it") for n in (0, 1)],
        "small": [
            _finding("key", REFUSING, "it refuses the key", "set the key"),
            _finding("down", DOWN, "it is down: connection refused", "read its log"),
        ],
        "solo": [_finding("down", BROKEN_NODE, "its rank 127.0.0.1:2 is down", "read that log")],
    }
    usual = {"connector": "none", "serving": True, "paused": False, "models": [], "in_flight": 0}
    return {
        "serving": True,
        "in_flight": 0,
        "members": members,
        "recent": {"requests_per_second": 0, "errors_per_second": 0, "tokens_per_second": 0},
        "config": {"reloads": 1, "error": "", "needs_restart": ["port"]},
        "deployments": [
            {"name": name, **usual, "waiting": {}, "findings": its}
            for name, its in findings.items()
        ],
    }


# Each notice's deployment, problem and cure.
NOTICES = [
    ("", "Changed in the config file, but not in effect: port", "restart this proxy"),
    ("big", f"1 decoder slower than the rest: {SLOW} (2.0x)", ""),
    ("big", "big-0:8200, big-1:8200: it is short", "lengthen it"),
    ("small", f"1 decoder not serving: {DOWN} (down)", "read its log"),
    ("small", f"{REFUSING}: it refuses the key", "set the key"),
    ("solo", f"{BROKEN_NODE}: its rank 127.0.0.1:2 is down", "read that log"),
]


def _rank(address, tokens=0):
    return {"address": address, "state": "up", "reason": "", "in_flight": 0, "tokens": tokens}


def _member(deployment, address, **more):
    return _rank(address) | {"role": "decode", "deployment": deployment} | more


def _finding(kind, member, problem, cure):
    return {"level": "fault", "kind": kind, "member": member, "problem": problem, "cure": cure}
