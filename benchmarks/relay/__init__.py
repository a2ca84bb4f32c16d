"""The cost of relaying tokens, for Lockstep, and for vllm-router and nginx if installed."""
