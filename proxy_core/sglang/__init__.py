"""What we know of SGLang: its probes, loads, request fields, refusals and aborts. No I/O."""
