"""Serving a request with several sequences as one request for each."""
