"""What the front door reads in a request and its reply, and what it changes. No I/O."""
