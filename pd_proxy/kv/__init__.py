"""KV that has been computed for a request: its lease, and freeing it when it is not used."""
