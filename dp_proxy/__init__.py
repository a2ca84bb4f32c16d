"""One decode node: spreads requests over its ranks, and keeps them in lockstep."""
