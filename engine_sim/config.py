"""The settings of one simulated engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Adapter(NamedTuple):
    """A LoRA adapter that a call has loaded."""

    name: str
    path: str
    weights_version: int

    @property
    def cache_key(self) -> str:
        return f"{self.name}\0{self.path}\0"


@dataclass(frozen=True)
class Config:
    role: Literal["prefill", "decode"]
    host: str = "127.0.0.1"
    port: int = 0
    model: str = "simulated"
    max_model_len: int = 131072
    dp_size: int = 1  # the number of independent ranks behind the HTTP port
    max_num_seqs: int | None = None  # per rank; further sequences wait
    max_num_batched_tokens: int = 0  # the most that a rank computes in one step; 0 is no limit
    scheduling_policy: str = "fcfs"  # with "priority", that decides among the waiting sequences
    # The limit on running and waiting sequences over all ranks. Further requests get a 503.
    max_num_queued_reqs: int | None = None
    dev_mode: bool = True  # whether the engine serves the pause and sleep routes
    # The vLLM version whose replies to imitate. If empty, they are those of 0.32, but the engine
    # has no /version route.
    version: str = ""
    # The parser of reasoning and tool calls. If empty, the model does neither. It also decides the
    # chat template, so a prefiller and its decoders must all have one, or all have none.
    parser: str = ""
    scale_out: bool = False  # whether the engine serves the render and derender routes
    enable_prompt_token_ids: bool = False  # vLLM's flag of that name, which came with 0.36
    tokens_per_step: int = 1  # above 1, a step makes from one token to this many
    connector: str = "nixl"
    kv_port: int = 0  # the port of rank 0's KV side channel; the other ranks use the next ports
    kv_lease: float = 30.0
    # The prefillers where a decoder looks for KV, for connectors whose requests name no prefiller.
    kv_sources: tuple[str, ...] = ()
    telemetry_url: str = ""  # where an LMCache prefiller reports that it has stored KV
    kv_shards: int = 2  # the number of LMCache workers, each of which sends its own report
    # The addresses for heartbeats, registration and step announcements. Empty for a stock engine.
    pd_proxy: str = ""  # several are separated by commas
    dp_proxy: str = ""
    notify: str = ""
    notifies_per_step: int = 1  # a real rank announces once from each tensor-parallel worker
    numbers_steps: bool = False
    spare_step: bool = False  # notice the end of a request one step late, as vLLM's V0 engine does
    root: str = ""  # where the weights were loaded from; if empty, that is the model's name
    weights_version: int = 0  # each gives other text; no route of vLLM's shows it
    pooling: bool = False  # whether the model embeds and scores, and does not generate
    adapters: tuple[str, ...] = ()  # LoRA adapters, each loaded by the first request that names it
    runtime_lora: bool = True  # whether the engine serves the routes that load and unload adapters
    loaded_adapters: Mapping[str, Adapter] = field(default_factory=dict, hash=False)
    tokenizer_info: bool = True  # whether the engine serves /tokenizer_info
    # Seconds for each prompt token that is not cached. Computing it holds up the next step.
    compute_time: float = 0
    transfer_time: float = 0
    tokenize_time: float = 0  # for each token of a prompt that is not given as ids
    cache_tokens: int = 0  # of each rank's prefix cache; 0 is about a million, and no metric says
    request_log: str = ""  # the file that gets a line for each request that generates
    # The connector "sglang" implies its family. With any other, an SGLang engine is a plain one.
    family: Literal["vllm", "sglang"] = "vllm"
    # The rest apply only to SGLang. Those without a comment are its flags of the same names.
    api_key: str = ""
    admin_api_key: str = ""
    enable_lora: bool = False
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    abort_on_priority_when_disabled: bool = False
    incremental_streaming_output: bool = False
    header_overrides: bool = False  # SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES
    room_timeout: float = 300.0  # how long one leg of a hand-off waits for the other
    health_time: float = 1.0  # the least that /health takes

    @property
    def is_sglang(self) -> bool:
        return "sglang" in (self.family, self.connector)

    @property
    def disaggregation_mode(self) -> str:
        """The role in SGLang's words, in which a plain engine has the mode "null"."""
        return self.role if self.connector == "sglang" else "null"

    @property
    def weights(self) -> str:
        return self.root or self.model
