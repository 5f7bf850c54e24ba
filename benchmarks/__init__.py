"""Benchmarks on real services. docs/explain/benchmarks.md has the method and the figures."""
