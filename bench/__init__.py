"""Benchmarks. They are no part of the product."""
