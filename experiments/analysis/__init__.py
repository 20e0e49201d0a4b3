"""Measurements on a finished run: attribute gaps, activation maps and linear probes."""
