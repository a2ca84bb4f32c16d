"""What step sync costs. docs/performance.md has the method."""
