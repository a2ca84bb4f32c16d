"""The DP proxy's end of the link. docs/link.md describes the protocol."""
