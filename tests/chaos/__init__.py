"""Real processes under load and under faults. `make chaos` runs it; see docs/testing.md."""
