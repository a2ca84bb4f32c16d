"""What a chaos run sends to its two SGLang deployments, and what it excuses and checks there."""

import contextlib
from collections import Counter

from tests.support.rig import COMPLETIONS

# Each is the name of a deployment and of its model.
ROOMS, PLAIN = "sglang", "plain-sglang"
ROOM_PREFILL, ROOM_DECODE = f"{ROOMS} prefill", f"{ROOMS} decode"
ROLES = {ROOMS: (ROOM_PREFILL, ROOM_DECODE), PLAIN: (PLAIN,)}
EVERY_ROLE = (*ROLES[ROOMS], *ROLES[PLAIN])
KEY = "key-of-the-engines"
CRASHED = "cut by a crash on SGLang"
# All clients name the same room and id, so an engine that got them would mix their requests up.
_STEERING = {"bootstrap_room": 7, "bootstrap_host": "127.0.0.1", "rid": "mine", "routed_dp_rank": 9}
_BEFORE_OUTPUT = ("response.created", "response.in_progress", "response.failed", "error")


def steering(rng):
    """Return fields and headers with which a client tries to steer the engines."""
    chosen = dict(rng.sample(sorted(_STEERING.items()), rng.randint(1, len(_STEERING))))
    headers = {f"x-override-{name.replace('_', '-')}": str(it) for name, it in chosen.items()}
    return rng.choice([(chosen, {}), ({}, headers), (chosen, headers)])


class Crashes:
    """Knows which requests were open during a fault that can cut their deployment's streams."""

    def __init__(self):
        self._begun, self._ended = Counter(), Counter()

    @contextlib.contextmanager
    def of(self, deployments):
        self._begun.update(deployments)
        yield
        self._ended.update(deployments)

    def watch(self, deployment):
        """Return a function that says whether there has been one since this call."""
        ended = self._ended[deployment]
        return lambda: self._begun[deployment] > ended


def cannot_survive_crash(answer, path):
    """Only a completion's events have token ids. Before any output, a retry must hide a crash."""
    events = [event for event in answer.events if event != "[DONE]" and "error" not in event]
    return path != COMPLETIONS and any(event.get("type") not in _BEFORE_OUTPUT for event in events)


def misused_rooms(legs, waiting):
    """`legs` counts them by role and room. `waiting` counts those still in a room, by engine."""
    problems = [f"{n} legs still wait in rooms on {name}" for name, n in waiting.items() if n]
    if reused := sorted({room for (_, room), count in legs.items() if count > 1}):
        problems.append(f"{len(reused)} rooms were used twice, such as {reused[0]}")
    return problems
