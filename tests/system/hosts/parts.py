"""What the tests of strangers share."""

import json
import sys
from pathlib import Path

DOOR, ENGINE, NODE, OTHER, STRANGER = (f"10.0.0.{number}" for number in (1, 2, 3, 4, 66))
PD, DP = 10001, 10004
QUICK = ("--host", "0.0.0.0", "--probe-interval", 0.2)
PROMPT = {"prompt": "a secret"}


def front_door(network, *flags, env=None):
    return network.host(DOOR).start("pd-proxy", *QUICK, *flags, env=env)


def dp_proxy(network, *flags, on=NODE, env=None):
    return network.host(on).start("dp-proxy", *QUICK, *flags, env=env)


def recorder(network, on, *messages, port=8000):
    """Start an engine that records its requests, and sends these messages."""
    words = [word for message in messages for word in message]
    return network.host(on).start(
        sys.executable, Path(__file__).with_name("recorder.py"), port, *words
    )


def heartbeats(address, to=f"{DOOR}:30002"):
    return "DEALER", to, "often", json.dumps({"type": "D", "http_address": address})


def registration(address):
    """An original Ascend rank sends this once, to its node's network address."""
    return "DEALER", f"{NODE}:30006", "once", json.dumps({"type": "DP", "http_address": address})


def steps(address):
    message = {"info": "notify_step", "http_address": address}
    return "PUSH", f"{NODE}:30005", "often", json.dumps(message)


def requests_of(engine):
    return [json.loads(line) for line in engine.log.split("\n")[:-1]]


def prompts_of(engine):
    """Leave out probes, and the requests that a proxy makes up."""
    posts = [one for one in requests_of(engine) if one["body"]]
    return [one for one in posts if "a secret" in str(one["body"])]


def keys_seen_by(engine):
    return {one["headers"].get("authorization") for one in requests_of(engine)}


def refused(status):
    return {(one["host"], one["port"]) for one in status["refused"]}


def up(status):
    return {one["address"] for one in status["members"] if one["state"] == "up"}
