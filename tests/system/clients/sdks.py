"""Connecting either SDK to a proxy, and to nothing else."""

KEY = "the-clients-key"
MODEL = "simulated"
TEXT = "Why do ranks step together?"
TURNS = [{"role": "user", "content": TEXT}]
PROMPT_TOKENS, TURNS_TOKENS = 5, 7


def options(sdk, base_url, key):
    return {
        "base_url": base_url,
        "api_key": key,
        # A retry would hide a failure.
        "max_retries": 0,
        "timeout": 10,
        "http_client": sdk.DefaultAsyncHttpxClient(trust_env=False),
    }
