"""Reads one directory per class, the layout of torchvision and Keras, as a table.

root/CLASS/...  or  root/train/CLASS/..., root/val/CLASS/..., root/test/CLASS/...
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import polars as pl

from ..console import format_truncated_list
from ..tabular.sample_table import TEST, TRAIN
from ..tabular.table import Table
from ..tabular.values import CLASS_COLUMN, DIRECTORY_SPLIT_CODES, normalize_name
from .dataset import SPLIT_NAMES
from .image_index import ImageIndex


def _are_split_directories(root: Path, names: set[str]) -> bool:
    """Return whether the top-level `names` are splits. A lone train among others is a class."""
    split_names = {name for name in names if normalize_name(name) in DIRECTORY_SPLIT_CODES}
    if len(split_names) < min(2, len(names)):
        return False
    if split_names != names:
        others = format_truncated_list(sorted(names - split_names))
        raise ValueError(f"{root} has split directories, and also {others}. Move those out of it.")
    return True


def _check_are_classes(root: Path, directories: list[list[str]]) -> None:
    """Raise ValueError if the first components of `directories` share most subdirectories."""
    for depth in (1, -1):  # An archive may wrap the classes, as in seg_train/seg_train/CLASS.
        pairs = {(parts[0], parts[depth]) for parts in directories if len(parts) > 1}
        parent_counts = Counter(child for _, child in pairs)
        shared = sorted(child for child, count in parent_counts.items() if count > 1)
        if len(shared) > max(1, len(parent_counts) / 2):
            parents = format_truncated_list(sorted({parent for parent, _ in pairs}))
            raise ValueError(
                f"In {root}, the directories ({parents}) contain the same subdirectories "
                f"({format_truncated_list(shared)}), so they are splits or sites, not classes. "
                "Rename them train, val and test, pass each as its own --data, or pass a table of "
                "file names and classes."
            )


def _get_split_names(directories: list[list[str]], classes: list[str]) -> list[str]:
    """Return each image's split. An only held-out split is test, and unlabeled images are train."""
    splits = [
        DIRECTORY_SPLIT_CODES[normalize_name(components[0])] if class_name else TRAIN
        for components, class_name in zip(directories, classes, strict=True)
    ]
    names = SPLIT_NAMES if TEST in splits else ("train", "test")
    return [names[split] for split in splits]


def read_class_directories(root: Path, is_replay: bool = False) -> Table:
    """Return a table with the columns file, class and, if there are several splits, split.

    Args:
        root: The directory of the classes, or of the splits.
        is_replay: See `DataConfig`.

    Raises:
        ValueError: If `root` cannot be listed completely, or has no two unambiguous classes.
    """
    index = ImageIndex(root)
    files = [entry.path for entry in index.entries]
    if index.errors:
        raise ValueError(index.errors[0])
    directories = [file.split("/")[:-1] for file in files]
    has_splits = _are_split_directories(root, {parts[0] for parts in directories if parts})
    depth = int(has_splits)
    if not is_replay:
        _check_are_classes(root, [parts[depth:] for parts in directories])
    classes = [parts[depth] if len(parts) > depth else "" for parts in directories]
    class_names = sorted(set(classes) - {""})
    if len(class_names) < 2:
        content = (
            f"only one class directory, {class_names[0]}"
            if class_names
            else "no images in subdirectories"
        )
        hint = "Pass a table's file, or a directory that has one subdirectory for each class."
        raise ValueError(f"{root} contains no list_attr_celeba.txt, and {content}. {hint}")

    columns = {CLASS_COLUMN: classes}
    if has_splits:
        splits = _get_split_names(directories, classes)
        if len({split for split, name in zip(splits, classes, strict=True) if name}) > 1:
            columns["split"] = splits
    series = [pl.Series(values).str.strip_chars() for values in columns.values()]
    table = Table.from_series(root, ["file", *columns], [pl.Series(files), *series])
    return replace(table, file_column=0, row_unit="image")
