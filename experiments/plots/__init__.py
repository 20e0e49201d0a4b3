"""Every plot, on matplotlib. Functions take arrays and strings, and return a `Figure`.

This package does not import torch, and imports matplotlib only when a figure is created.
"""
