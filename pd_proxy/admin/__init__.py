"""Steering the front door while it runs."""
