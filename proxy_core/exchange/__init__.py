"""A client's request, from its admission to its log line."""
