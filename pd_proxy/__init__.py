"""The front door: has each request prefilled, then decoded."""
