"""Results as text, tables and HTML pages. This package does not import torch."""
