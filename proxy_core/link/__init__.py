"""The ZeroMQ link between a PD proxy and a DP proxy. docs/link.md describes the protocol."""
