"""Carrying a reply from an engine to a client: a leg pushes into a sink, which can pause it."""
