"""Counting the tokens that each request has used, and recording them."""
