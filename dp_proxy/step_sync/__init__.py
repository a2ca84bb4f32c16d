"""Keeping ranks that share a collective from waiting for one that has nothing to do."""
