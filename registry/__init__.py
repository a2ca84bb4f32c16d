"""How processes find each other: addresses, wire messages, leases, and ZeroMQ sockets."""
