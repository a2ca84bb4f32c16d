"""Continuing a cut stream on another decoder, so that the client sees one reply."""
