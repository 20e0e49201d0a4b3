"""Maintenance tools: the benchmark subset, synthetic data, test vectors and results tables."""
