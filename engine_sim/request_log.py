"""An engine's own account of what it has done for each request."""

import time

import msgspec

from engine_sim.api.validation import Job
from engine_sim.config import Config


class Entry(msgspec.Struct):
    """One line of the log. Its times are in seconds since 1970."""

    id: str
    tag: str
    role: str
    port: int
    priority: int
    seed: int | None
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    made: list[int]  # the tokens of each sequence; empty if the request never had a seat and KV
    is_whole: bool  # whether every sequence ran to its limit or to the end of its text
    arrived: float
    first_token: float | None
    ended: float


def add(
    config: Config,
    job: Job,
    made: list[int],
    is_whole: bool,
    arrived: float,
    first_token: float | None,
) -> None:
    entry = Entry(
        id=job.id,
        tag=job.tag,
        role=config.role,
        port=config.port,
        priority=job.priority,
        seed=job.seed,
        prompt_tokens=job.prompt_tokens,
        cached_tokens=job.cached_tokens,
        computed_tokens=job.computed_tokens,
        made=made,
        is_whole=is_whole,
        arrived=arrived,
        first_token=first_token,
        ended=time.time(),
    )
    with open(config.request_log, "ab") as log:
        log.write(msgspec.json.encode(entry) + b"\n")
