"""Joining each kind of state to `doors`, for a service of several workers."""
