"""Choosing a rank for a request: the load on each rank, and the policies. No I/O."""
