"""The other DP proxies of a group that spans nodes."""
