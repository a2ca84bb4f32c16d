"""The front door's end of the link. docs/link.md describes the protocol."""
