"""Methods that need a network or a loop of their own, and the interface that runs use."""

from .base import Method

__all__ = ["Method"]
