"""Comparing methods over loss weights and seeds: the plan, the sweep and the tables."""
