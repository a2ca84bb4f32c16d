"""Who is there: addresses, wire messages, leases, and the ZeroMQ sockets that carry them."""
