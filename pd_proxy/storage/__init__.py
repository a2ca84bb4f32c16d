"""Writing files from threads, so that a hung disk stops no request."""
