"""The status of 128 nodes, a few of them in trouble: more than a test can start."""

SLOW, OUT, FULL, HEAVY, WELL = (f"node-{number}:10004" for number in (70, 90, 100, 110, 120))


def status():
    nodes = {f"node-{number}:10004": _node(number) for number in range(128)}
    nodes[SLOW]["recent_ms"] = 60.0
    nodes[OUT] |= {"state": "standby", "reason": "7 of 8 ranks are up"}
    nodes[OUT]["ranks"][3] |= {"state": "down", "reason": "connection refused"}
    nodes[FULL]["ranks"][1]["nearly_full"] = True
    nodes[HEAVY]["ranks"][2]["tokens"] = 57_000
    for node in nodes.values():
        node["deployment"] = "default"
        node["tokens"] = sum(rank["tokens"] for rank in node["ranks"])
    recent = {
        "requests_per_second": 80.0,
        "errors_per_second": 1.5,
        "tokens_per_second": 9000.0,
        "first_token_ms": {"p50": 300.0, "p99": 2500.0},
        "per_token_ms": {"p50": 20.0, "p99": 60.0},
        "phases_ms": {"queue": 40.0, "prefill": 200.0, "hand_off": 60.0},
        "loop_lag_ms": 250.0,
    }
    waiting = {"decoder": 4, "prefiller": 0}
    return {
        "proxy": "pd",
        "serving": True,
        "reason": "",
        "in_flight": 1024,
        "connector": "nixl",
        "waiting": waiting,
        "deployments": [
            {"name": "default", "connector": "nixl", "waiting": waiting, "findings": []}
        ],
        "recent": recent,
        "members": [*nodes.values()],
    }


FINDINGS = [
    f"1 decoder not serving: {OUT} (standby)",
    f"1 decoder slower than the rest: {SLOW} (3.0x)",
    f"1 rank nearly out of KV cache: node-100:8201 on {FULL}",
    f"1 rank far above the group's mean load: node-110:8202 on {HEAVY} (7.1x)",
    "4 requests queued for a decoder",
    "1.5 requests a second are failing",
    "This proxy is short of CPU: its event loop ran 250 ms late",
]


def _node(number):
    well = {"state": "up", "reason": "", "in_flight": 1, "tokens": 1000}
    stock = {"nearly_full": False, "busy_steps": 0, "idle_steps": 0, "idle_requests": 0}
    ranks = [{"address": f"node-{number}:{8200 + rank}", **well, **stock} for rank in range(8)]
    address = f"node-{number}:10004"
    return {"address": address, "role": "decode", **well, "recent_ms": 20.0, "ranks": ranks}
