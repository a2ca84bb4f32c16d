"""What every call from the front door to a rank has in common."""
