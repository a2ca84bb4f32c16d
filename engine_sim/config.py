"""How one simulated engine is set up."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Config:
    role: Literal["prefill", "decode"]
    host: str = "127.0.0.1"
    port: int = 0
    model: str = "simulated"
    max_model_len: int = 131072
    dp_size: int = 1  # independent ranks behind the one port
    max_num_seqs: int | None = None  # for each rank; more wait
    max_num_queued_reqs: int | None = None  # running or waiting, in all ranks; more get 503
    dev_mode: bool = True  # whether it has the routes that pause it and put it to sleep
    connector: str = "nixl"
    kv_port: int = 0  # rank 0's side channel; the other ranks' follow it
    kv_lease: float = 30.0
    # For connectors that are told of no peer: the prefillers whose KV a decoder can reach.
    kv_sources: tuple[str, ...] = ()
    telemetry_url: str = ""  # where an lmcache prefiller reports
    kv_shards: int = 2  # how many of its workers do so
    # Where to heartbeat, to register, and to announce steps. A stock engine does none of these.
    pd_proxy: str = ""
    dp_proxy: str = ""
    notify: str = ""
    notifies_per_step: int = 1  # one from each tensor-parallel worker
    numbers_steps: bool = False
    spare_step: bool = False  # it notices a request's end one step late, as V0 does
