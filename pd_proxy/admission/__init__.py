"""Where a request waits or is turned away: for a pause, for a slot, or for CPU."""
