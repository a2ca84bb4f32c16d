"""What we know of vLLM as an engine: its probes, metrics, refusals and quirks. No I/O."""
