"""HTTP messages, JSON bodies and server-sent events, as values. No I/O."""
