"""The ranks of this node and the other nodes of its DP group, and whether they can serve."""
