"""Predictions of a trained model for new images, or for new rows of features."""

from .inference import Answer, predict

__all__ = ["Answer", "predict"]
