"""Matches file names to paths by their longest common suffix of path components."""

import functools
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl

from ..torchless import Array
from .table import Table
from .values import DIRECTORY_SPLIT_CODES, MISSING, is_image_name

# Takes a candidate's index, and its path before the matched suffix. The maximum result wins.
PriorityFunction = Callable[[int, str], Any]

UNNORMALIZED_PATH = re.compile(r"\\|//|\./|/\.|/$")


# ---- Paths ----
def normalize_path(path: str) -> str:
    """Return a path or URL in NFC, with forward slashes and no redundant components."""
    if path.isascii() and not UNNORMALIZED_PATH.search(path):
        return path
    path = unquote(path) if "://" in path else path
    path = unicodedata.normalize("NFC", path).replace("\\", "/")
    return posixpath.normpath(path) if "/" in path else path


def normalize_paths(paths: pl.Series) -> pl.Series:
    """Apply `normalize_path` to a series, calling it only for paths that it may change."""
    rows = paths.str.contains(rf"[^\x00-\x7f]|{UNNORMALIZED_PATH.pattern}").arg_true()
    if not len(rows):
        return paths
    return paths.clone().scatter(rows, [normalize_path(path) for path in paths.gather(rows)])


def strip_query(path: str) -> str:
    """Remove the query string, if `path` is a URL."""
    return path.partition("?")[0] if "://" in path else path


def strip_extension(path: str) -> str:
    """Remove an image or DICOM file extension."""
    return path.rpartition(".")[0] if is_image_name(path) or path.endswith(".dcm") else path


def get_stem(path: str) -> str:
    """Return c for a/b/c.jpg."""
    return strip_extension(path).rpartition("/")[2]


def _iterate_suffixes(path: str) -> Iterator[str]:
    """Yield a/b/c, b/c and c for a/b/c.jpg."""
    suffix = strip_extension(path).lstrip("/")
    while suffix:
        yield suffix
        suffix = suffix.partition("/")[2]


def _get_prefix(path: str, suffix: str) -> str:
    """Return a/ for the path a/b/c.jpg and the suffix b/c."""
    return strip_extension(path).removesuffix(suffix)


@functools.lru_cache(1024)
def _get_directory_splits(name: str) -> frozenset[int]:
    """Return the splits that a directory name mentions, as val, train2017 and TestImages do."""
    words = map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return frozenset(DIRECTORY_SPLIT_CODES[word] for word in words if word in DIRECTORY_SPLIT_CODES)


def are_in_different_splits(left: str, right: str) -> bool:
    """Return whether two paths are like val/7.jpg and train/7.jpg, which are never one image."""
    left_directories = left.split("/")[:-1]
    right_directories = right.split("/")[:-1]
    while left_directories and left_directories[-1:] == right_directories[-1:]:
        right_directories.pop()
        if left_directories.pop().lower() in DIRECTORY_SPLIT_CODES:
            return False  # The innermost split directory decides.
    left_splits = next(filter(None, map(_get_directory_splits, reversed(left_directories))), None)
    right_splits = next(filter(None, map(_get_directory_splits, reversed(right_directories))), None)
    return bool(left_splits and right_splits and left_splits.isdisjoint(right_splits))


# ---- Matching ----
def match_paths(
    names: Sequence[str], candidates: Sequence[str], get_priority: PriorityFunction | None = None
) -> Array:
    """Return, for each name, the index of the candidate with the longest common suffix, or −1.

    Ties are broken in favor of a candidate that consists of the suffix alone, then by
    `get_priority`, then in favor of the same extension.

    >>> match_paths(["/home/ann/val/1.png", "2", "3.jpg"], ["2.jpg", "train/1.jpg", "val/1.jpg"])
    array([ 2,  0, -1])

    Raises:
        ValueError: If a tie remains, or the matches mix directories of different priority.
    """
    # Fast paths for millions of names: usually they are equal, or their stems are unique.
    matches = _match_exactly(names, candidates)
    if matches is not None and (matches >= 0).all():
        return matches
    names, candidates = _strip_redundant_queries(names, candidates)
    names = [normalize_path(name) for name in names]
    paths = [normalize_path(candidate) for candidate in candidates]
    matches = _match_exactly(names, paths)
    if matches is not None and (matches >= 0).all():
        return matches
    matches = _match_exactly(map(get_stem, names), map(get_stem, paths))
    if matches is None:
        return _match_suffixes(names, paths, get_priority)
    for row, index in enumerate(matches.tolist()):
        if index >= 0 and "/" in names[row] and are_in_different_splits(names[row], paths[index]):
            matches[row] = MISSING
    return matches


def _match_exactly(keys: Iterable[str], candidates: Iterable[str]) -> Array | None:
    """Return each key's index in `candidates` or −1; or None if the match is not one-to-one."""
    index_by_candidate: dict[str, int] = {}
    for index, candidate in enumerate(candidates):
        if index_by_candidate.setdefault(candidate, index) != index:
            return None
    matches = np.array([index_by_candidate.get(key, MISSING) for key in keys], np.int64)
    match_counts = np.bincount(matches[matches >= 0])
    return None if (match_counts > 1).any() else matches


def _strip_redundant_queries(*path_lists: Sequence[str]) -> Sequence[Sequence[str]]:
    """Remove the query strings of URLs, unless they distinguish two URLs in one list."""
    if not any("?" in path for paths in path_lists for path in paths):
        return path_lists
    stripped_lists = [list(map(strip_query, paths)) for paths in path_lists]
    pairs = zip(stripped_lists, path_lists, strict=True)
    are_redundant = all(len(set(stripped)) == len(set(paths)) for stripped, paths in pairs)
    return stripped_lists if are_redundant else path_lists


def _index_suffixes(names: list[str], paths: list[str]) -> tuple[list[str], dict[str, list[int]]]:
    """Return each name's longest suffix that a path has, or "", and the paths with each of them."""
    path_suffixes = {suffix for path in paths for suffix in _iterate_suffixes(path)}
    longest_suffixes = []
    for name in names:
        common_suffixes = filter(path_suffixes.__contains__, _iterate_suffixes(name))
        longest_suffixes.append(next(common_suffixes, ""))
    indices_by_suffix: dict[str, list[int]] = {suffix: [] for suffix in longest_suffixes}
    for index, path in enumerate(paths):
        for suffix in filter(indices_by_suffix.__contains__, _iterate_suffixes(path)):
            indices_by_suffix[suffix].append(index)
    return longest_suffixes, indices_by_suffix


def _match_suffixes(
    names: list[str], paths: list[str], get_priority: PriorityFunction | None
) -> Array:
    """Implement `match_paths` for normalized paths whose stems are not unique."""
    suffixes, indices_by_suffix = _index_suffixes(names, paths)

    def get_rank(index: int, row: int) -> tuple[Any, ...]:
        prefix = _get_prefix(paths[index], suffixes[row])
        priority = get_priority(index, prefix) if get_priority else 0
        extension = names[row].removeprefix(strip_extension(names[row]))
        return prefix == "", priority, bool(extension) and paths[index].endswith(extension)

    matches = np.full(len(names), MISSING)
    match_by_used_prefix: dict[str, str] = {}
    match_by_rejected_prefix: dict[str, str] = {}
    for row, (name, suffix) in enumerate(zip(names, suffixes, strict=True)):
        indices = [
            i for i in indices_by_suffix[suffix] if not are_in_different_splits(name, paths[i])
        ]
        if not indices:
            continue
        best, *others = sorted(indices, key=functools.partial(get_rank, row=row), reverse=True)
        if others and get_rank(best, row) == get_rank(others[0], row):
            raise ValueError(f"{name} matches {paths[best]} and {paths[others[0]]} equally well.")
        matches[row] = best
        prefix = _get_prefix(paths[best], suffix)
        match_by_used_prefix[prefix] = paths[best]
        rejected_prefixes = {_get_prefix(paths[index], suffix) for index in others} - {prefix, ""}
        match_by_rejected_prefix |= dict.fromkeys(rejected_prefixes, paths[best])

    # A directory of masks must not supply the images that the preferred directory lacks.
    conflict = min(match_by_used_prefix.keys() & match_by_rejected_prefix.keys(), default=None)
    if conflict is not None:
        examples = f"{match_by_rejected_prefix[conflict]} and {match_by_used_prefix[conflict]}"
        raise ValueError(f"some names are in two directories, and others in only one: {examples}.")
    _discard_weak_matches(matches, names, suffixes, paths)
    return matches


def _discard_weak_matches(
    matches: Array, names: list[str], suffixes: list[str], paths: list[str]
) -> None:
    """Unmatch each name whose own file is missing, so that a/1.jpg does not match b/1.jpg."""
    directories = [name.rpartition("/")[0] for name in names]
    depths = [suffix.count("/") for suffix in suffixes]
    max_depths: Counter[str] = Counter()
    for directory, depth in zip(directories, depths, strict=True):
        max_depths[directory] = max(max_depths[directory], depth)
    for row, directory in enumerate(directories):
        if depths[row] < max_depths[directory]:
            matches[row] = MISSING

    def get_match_quality(row: int) -> tuple[int, bool]:
        return depths[row], paths[matches[row]].endswith(posixpath.basename(names[row]))

    match_counts = Counter(matches[matches >= 0].tolist())
    colliding_rows = [row for row, index in enumerate(matches.tolist()) if match_counts[index] > 1]
    best_row_by_path: dict[int, int] = {}
    for row in sorted(colliding_rows, key=get_match_quality, reverse=True):
        best_row = best_row_by_path.setdefault(matches[row], row)
        if not _may_be_same_file(names[row], names[best_row]):
            matches[row] = MISSING


def _may_be_same_file(left: str, right: str) -> bool:
    """Return whether one path is a suffix of the other. a.jpg and a.png are different files."""
    if not (is_image_name(left) and is_image_name(right)):
        left = strip_extension(left)
        right = strip_extension(right)
    shorter, longer = sorted([left.lower(), right.lower()], key=len)
    return f"/{longer}".endswith(f"/{shorter}")


def find_unique_image_rows(
    table: Table, values: Array, paths: Sequence[str] | None = None
) -> list[int]:
    """Return the first row of each image.

    Args:
        table: The rows.
        values: For each row, the labels on which all rows of one image must agree.
        paths: Each row's normalized path. The default comes from the table's file column.

    Raises:
        ValueError: If two rows of one image disagree.
    """
    if paths is None:
        paths = [normalize_path(name) for name in table.get_file_names()]
    first_row_by_path: dict[str, int] = {}
    for row, path in enumerate(paths):
        first_row = first_row_by_path.setdefault(path, row)
        if first_row != row and (values[first_row] != values[row]).any():
            lines = f"lines {table.line_numbers[first_row]} and {table.line_numbers[row]}"
            raise table.make_error(f"{lines}: {path} has two labels or splits. Keep one.")
    repeat_count = len(paths) - len(first_row_by_path)
    if repeat_count:
        table.warn(f"{table.source}: {repeat_count} repeated rows are counted once.")
    return list(first_row_by_path.values())
