"""Exporting a model as one ONNX file, which is written only if it passes validation."""

from .api import export

__all__ = ["export"]
