"""Changing the front door's members while it runs."""
