"""The HTTP API of vLLM: which requests it accepts, and the shapes of its replies."""
