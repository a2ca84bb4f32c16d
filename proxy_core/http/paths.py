"""The paths on which both proxies answer probes and take orders, whatever their engines are."""

HEALTH = "/health"
READY = "/ready"  # SGLang's name for it
MODELS = "/v1/models"
VERSION = "/version"
TOKENIZER_INFO = "/tokenizer_info"
PAUSE, UNPAUSE, IS_PAUSED = "/pause", "/resume", "/is_paused"
RESET_PREFIX_CACHE = "/reset_prefix_cache"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
START_PROFILE, STOP_PROFILE = "/start_profile", "/stop_profile"


def with_query(path: str, query: str) -> str:
    return f"{path}?{query}" if query else path
