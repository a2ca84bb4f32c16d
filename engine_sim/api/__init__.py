"""The HTTP API of vLLM 0.32: what it accepts, and the shapes of what it answers."""
