"""Benchmarks. docs/performance.md gives their results."""
