"""Locates a data set's files, and reads CelebA's published layout through the core."""

import itertools
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from tadet import data

from ..filesystem import acquire_lock
from ..source_hash import hash_source_files
from ..tabular.column_roles import PersonIds, encode_identifiers, find_person_ids
from ..tabular.data_config import DataConfig
from ..tabular.encoding import EncodedColumn, make_column
from ..tabular.expressions import check_groups_mix_classes
from ..tabular.grouping import factorize, merge_groupings
from ..tabular.inferences import log_inferences
from ..tabular.path_matching import find_unique_image_rows, match_paths, normalize_path
from ..tabular.readers import read_table
from ..tabular.sample_table import SampleTable
from ..tabular.table import Table
from ..tabular.values import BINARY_CATEGORIES, MISSING
from ..torchless import Array

ATTRIBUTES_STEM = "list_attr_celeba"
PARTITION_STEM = "list_eval_partition"
IDENTITY_STEM = "identity_CelebA"


# ---- Paths ----
def find_annotation_file(root: Path, stem: str) -> Path | None:
    """Return the table called `stem` in any known layout under `root`, or None."""
    return data.find_annotation_file(root, stem, (".txt", ".csv", ".jsonl", ".parquet"))


def find_table(path: Path) -> Path:
    """Return the table at or in `path`, or else `path` itself, as a root of class directories."""
    if not path.exists():
        raise FileNotFoundError(f"The data path {path} does not exist.")
    if path.is_file():
        return path
    table_path = find_annotation_file(path, ATTRIBUTES_STEM)
    return table_path or find_annotation_file(path, "metadata") or path


def get_data_root(table_path: Path) -> Path:
    """Return the directory that contains a table's images and other annotation files."""
    directory = table_path.absolute() if table_path.is_dir() else table_path.absolute().parent
    return directory.parent if directory.name == "Anno" else directory


def get_table_root(table: Table) -> Path:
    """Return the directory that the file names of `table` are relative to."""
    return table.root or get_data_root(Path(table.source))


def resolve_data_path(path: str | Path | None, cache: str | None) -> Path:
    """Return the --data `path` or, for None, the synthetic faces, which are generated once."""
    if path is not None:
        return Path(path).expanduser()
    directory = data.get_cache_directory(cache) / f"drawn-faces-{hash_source_files('data.py')[:10]}"
    completion_marker = directory / ".whole"
    with acquire_lock(directory.with_suffix(".lock")):
        if not completion_marker.exists():
            data.draw_faces(directory)
            completion_marker.touch()
    return directory


# ---- Annotation files in any format ----
def is_celeba_table(table: Table) -> bool:
    """Return whether `table` was read from a file with the name of CelebA's attribute file."""
    return Path(table.source).name.startswith(f"{ATTRIBUTES_STEM}.")


def look_up_annotations(table: Table, file_column: int, codes: Array, names: list[str]) -> Array:
    """Return, for each of `names`, the entry of `codes` for its row in `table`, or −1."""
    table_names = table.get_values(file_column)
    rows = find_unique_image_rows(table, codes, [normalize_path(name) for name in table_names])
    try:
        matches = match_paths(names, [table_names[row] for row in rows])
    except ValueError as error:
        raise table.make_error(f"{error} Keep one.") from None
    return np.where(matches >= 0, codes[rows][matches], MISSING).astype(np.int64)


def find_dataset_person_ids(
    table: Table,
    file_names: list[str],
    person: str | None = None,
    reserved_columns: Collection[int] = (),
    attributes: Sequence[EncodedColumn] | None = None,
) -> PersonIds:
    """Apply `find_person_ids`, and fall back on CelebA's identity file, joined by `file_names`."""
    path = None
    if not person and is_celeba_table(table):
        path = find_annotation_file(get_table_root(table), IDENTITY_STEM)
    person_ids = find_person_ids(table, person, reserved_columns, None if path else attributes)
    if path is None or person_ids.column:
        return person_ids
    identities = read_table(path)
    assert identities.file_column is not None  # `read_table` has checked it.
    codes = encode_identifiers(identities, len(identities.column_names) - 1)
    codes = look_up_annotations(identities, identities.file_column, codes, file_names)
    if (codes == MISSING).all():
        raise identities.make_error(f"it lists none of the images, such as {file_names[0]}.")
    return PersonIds(path.name, merge_groupings(codes))


# ---- The published layout, which the core reads faster, and whose cache it shares ----
def _scan_published_file(path: Path | None, value_pattern: str) -> tuple[list[str], set[str]]:
    """Return the columns and images of a file in CelebA's exact format. Others have neither."""
    if path is None:
        return [], set()
    lines = path.read_text("utf-8-sig", "replace").replace(",", " ").rstrip().splitlines()
    header = list(itertools.takewhile(lambda line: "." not in line, lines))
    declared_count, names = data.parse_header(header)
    rows = pl.Series(lines[len(header) :], dtype=pl.String)
    row_pattern = rf"^\d+\.jpg( +{value_pattern}){{{max(1, len(names))}}} *$"
    files = set(rows.str.extract(r"^(\d+\.jpg)").to_list())
    is_complete = len(files) == len(rows) and declared_count in (None, len(rows))
    if is_complete and rows.str.contains(row_pattern).all():
        return names, files
    return [], set()


def _has_published_image(root: Path, name: str) -> bool:
    """Return whether the image `name` is in the directory or archive that the core reads."""
    candidates = [root / (path + suffix) for suffix in ("", ".zip") for path in data.IMAGE_PATHS]
    location = next(filter(Path.exists, candidates), root)
    if not zipfile.is_zipfile(location):
        return (location / name).is_file()
    with zipfile.ZipFile(location) as archive:
        return any(member.rpartition("/")[2] == name for member in archive.namelist())


def _find_identity_file(root: Path, config: DataConfig) -> Path | None:
    """Return the identity file that the core reads, unless `config` turns people off."""
    return data.find_annotation_file(root, IDENTITY_STEM) if config.person is None else None


def has_published_layout(table_path: Path, config: DataConfig) -> bool:
    """Return whether `config` selects plain attributes of unedited files in CelebA's layout."""
    has_options = config.image_root or config.split_file or config.filters or config.paths[1:]
    if config.missing_values is not None:
        return False
    if has_options or config.person not in (None, "none") or len(config.protected) != 1:
        return False
    if table_path.stem != ATTRIBUTES_STEM or not table_path.is_file():
        return False
    names, files = _scan_published_file(table_path, data.ATTRIBUTE_PATTERN)
    requested_names = {name.lower().replace(" ", "_") for name in (config.task, *config.protected)}
    if not files or not requested_names <= set(map(str.lower, names)):
        return False

    root = get_data_root(table_path)
    annotations = [(data.find_annotation_file(root, PARTITION_STEM), data.SPLIT_PATTERN)]
    if identity_path := _find_identity_file(root, config):
        annotations.append((identity_path, data.IDENTITY_PATTERN))
    for path, value_pattern in annotations:
        _, annotated_files = _scan_published_file(path, value_pattern)
        if not files <= annotated_files:
            return False
    return _has_published_image(root, min(files))


def read_published_samples(table_path: Path, config: DataConfig) -> SampleTable:
    """Read the annotation files of a data set that satisfies `has_published_layout`."""
    root = get_data_root(table_path)
    files, names, labels = data.read_labels(table_path, config.task, *config.protected)
    partition_path = data.find_annotation_file(root, PARTITION_STEM)
    assert partition_path is not None
    samples = SampleTable(
        target=make_column(names[0], BINARY_CATEGORIES, labels[0]),
        attributes=[make_column(names[1], BINARY_CATEGORIES, labels[1])],
        person_ids=np.arange(len(files)),
        row_ids=files,
        split=data.read_integer_column(partition_path, data.SPLIT_PATTERN, files),
        split_note=f"The split is that of {partition_path.name}.",
        root=root,
        is_celeba=True,
        is_split_predefined=True,
        is_split_published=True,
        excluded_counts={"unknown_class": 0, "unknown_group": 0},
    )
    if identity_path := _find_identity_file(root, config):
        identities = data.read_integer_column(identity_path, data.IDENTITY_PATTERN, files)
        samples.person_ids = factorize(identities)
        samples.person_column = identity_path.name
    if not config.is_replay:
        check_groups_mix_classes(samples.target, samples.attributes[0])
    log_inferences(samples, {"key": "file name"})
    return samples
