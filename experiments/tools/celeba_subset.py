"""The 13,000-image benchmark subset of CelebA, which is split by person."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tadet import data

from ..console import format_truncated_list, track_progress
from ..filesystem import save_text, write_atomically
from ..output_files import check_empty_directory
from ..tables.attributes import read_attributes
from ..tables.celeba import find_annotation_file
from ..tables.image_index import ImageIndex
from ..tables.splits import get_image_keys
from ..tabular.readers import read_table
from ..tabular.values import normalize_token

SOURCE_IMAGE_COUNT = 20_000  # The subset is taken from CelebA's first images.
DUPLICATE_IMAGES = ("014364", "019471")  # These are copies of earlier images.
SPLIT_SIZES = (8000, 2000, 3000)


def split_by_person(person_by_image: dict[str, str], sizes: Sequence[int]) -> dict[str, int]:
    """Return each selected image's split, by first-fit bin packing of people in SHA-256 order."""
    images_by_person = defaultdict(list)
    for image, person in person_by_image.items():
        images_by_person[person].append(image)
    capacities = list(sizes)
    split_by_image: dict[str, int] = {}
    for person in sorted(images_by_person, key=lambda key: hashlib.sha256(key.encode()).digest()):
        images = images_by_person[person]
        for split, capacity in enumerate(capacities):
            if capacity >= len(images):
                capacities[split] -= len(images)
                split_by_image |= dict.fromkeys(images, split)
                break
    return dict(sorted(split_by_image.items()))


def read_identities(path: Path) -> dict[str, str]:
    """Return the person id of each source image, by its file name without the extension.

    Raises:
        ValueError: If an image has no numeric person id.
    """
    table = read_table(path)
    person_ids = map(normalize_token, table.get_values(len(table.column_names) - 1))
    person_by_image = dict(zip(get_image_keys(table.get_file_names()), person_ids, strict=True))
    keys = [f"{number:06}" for number in range(1, SOURCE_IMAGE_COUNT + 1)]
    keys = [key for key in keys if key not in DUPLICATE_IMAGES]
    missing_keys = [key for key in keys if not person_by_image.get(key, "").isdecimal()]
    if missing_keys:
        raise ValueError(f"{path} has no person id for {format_truncated_list(missing_keys)}.")
    return {key: person_by_image[key] for key in keys}


def write_subset(celeba: Path, directory: Path, identity_path: Path | None = None) -> int:
    """Write the subset in CelebA's layout.

    Args:
        celeba: A copy of CelebA, in any layout that --data accepts.
        directory: The output directory, which must be new or empty.
        identity_path: identity_CelebA.txt, if it is not in `celeba`.

    Returns:
        The number of images.

    Raises:
        OSError: If the identity file is missing, or `directory` is not empty.
        ValueError: If an annotation is missing.
    """
    identity_path = identity_path or find_annotation_file(celeba, "identity_CelebA")
    if not identity_path:
        raise FileNotFoundError(f"{celeba} has no identity_CelebA.txt. Pass it as --identity.")
    check_empty_directory("DIRECTORY", directory)
    person_by_image = read_identities(identity_path)
    split_by_image = split_by_person(person_by_image, SPLIT_SIZES)
    attributes = read_attributes(celeba)
    row_by_image = {key: row for row, key in enumerate(get_image_keys(attributes.files))}
    missing_keys = [key for key in split_by_image if key not in row_by_image]
    if missing_keys:
        raise ValueError(f"{celeba} has no attributes for {format_truncated_list(missing_keys)}.")
    image_files = ImageIndex(celeba).require_files([f"{key}.jpg" for key in split_by_image])

    (directory / data.IMAGE_DIRECTORY).mkdir(parents=True)
    attribute_lines = [str(len(split_by_image)), " ".join(attributes.names)]
    keys = track_progress(split_by_image, "Copying images", unit="image")
    for key, image_file in zip(keys, image_files, strict=True):
        with image_file.open() as file:
            (directory / data.IMAGE_DIRECTORY / f"{key}.jpg").write_bytes(file.read())
        values = np.where(attributes.values[row_by_image[key]], " 1", "-1")
        attribute_lines.append(" ".join([f"{key}.jpg", *values]))
    annotations = {
        "list_eval_partition.txt": [f"{key}.jpg {split}" for key, split in split_by_image.items()],
        "identity_CelebA.txt": [f"{key}.jpg {person_by_image[key]}" for key in split_by_image],
        "list_attr_celeba.txt": attribute_lines,  # Last, so that no run starts on a partial subset.
    }
    for file_name, lines in annotations.items():
        write_atomically(directory / file_name, save_text, "\n".join([*lines, ""]))
    return len(split_by_image)
