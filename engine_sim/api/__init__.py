"""The HTTP API of vLLM 0.32: which requests it accepts, and the shapes of its replies."""
