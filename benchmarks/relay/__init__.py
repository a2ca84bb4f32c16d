"""The cost of carrying tokens, for us and for each peer that is installed."""
