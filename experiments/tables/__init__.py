"""Loads a table and its images as a `Dataset`, as docs/input-formats.md specifies.

    DataConfig ─ samples ─ SampleTable ─ splits ─ dataset ─ Dataset

`loading` runs these steps. `celeba` and `class_directories` handle those two layouts, `image_index`
locates each row's image, and `duplicates` finds the rows that must share a split.
"""

from .attributes import read_attributes
from .dataset import Dataset, Split
from .loading import load_dataset

__all__ = ["Dataset", "Split", "load_dataset", "read_attributes"]
