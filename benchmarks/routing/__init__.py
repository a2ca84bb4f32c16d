"""What routing costs, and what it gains. docs/performance.md has the method."""
