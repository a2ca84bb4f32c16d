"""What we know of vLLM: its probes, metrics, request fields, refusals and aborts. No I/O."""
