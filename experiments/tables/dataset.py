"""The `Dataset` that a run trains on, and its construction from a `SampleTable`."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tadet import data, metrics

from ..images import PixelRange
from ..tabular.grouping import has_repeats
from ..tabular.sample_table import TEST, TRAIN, UNASSIGNED, VALIDATION, SampleTable
from ..torchless import Array

SPLIT_NAMES = ("train", "val", "test")  # As written in splits.csv.


@dataclass
class Split(data.Split):
    """Labeled examples. In the training and test splits, `a` is −1 where the group is unknown."""

    def subset(self, indices: Tensor) -> Self:
        """Return the examples that `indices` selects, in that order. The images are shared."""
        indices = torch.arange(len(self))[indices.cpu()]
        device_indices = indices.to(self.y.device)
        hashes = self.perceptual_hashes
        return replace(
            self,
            files=[self.files[index] for index in indices.tolist()],
            y=self.y[device_indices],
            a=self.a[device_indices],
            rows=self.rows[indices.to(self.rows.device)],
            person=None if self.person is None else self.person[indices.numpy()],
            checksums=None if self.checksums is None else self.checksums[indices.numpy()],
            perceptual_hashes=None if hashes is None else hashes[indices.numpy()],
        )

    def known(self) -> Self:
        """Return the examples whose group is known."""
        return self.subset((self.a >= 0).nonzero().flatten())


@dataclass(kw_only=True)
class Dataset(data.Dataset):
    """The three splits of any table, with the names of their classes and groups.

    Attributes:
        content: A hash of the image files alone, in the order of `images`.
        people_digest: A hash of each image's person and split.
        classes: The name of each value of `y`.
        groups: The name of each value of `a`.
        left_out: The number of excluded rows for each reason.
        split_note: A description of how the split was obtained.
        warnings: Messages to store with the results.
        celeba: Whether the files are CelebA's, or synthetic faces in its layout.
        people: The column or file that identifies each image's person, or "".
        pixel_range: The values of black and white in images of more than 8 bits.
        split_of: Each file's split: train, val or test.
    """

    train: Split
    validation: Split
    test: Split
    content: str
    people_digest: str = ""
    classes: list[str] = field(default_factory=lambda: ["no", "yes"])
    groups: list[str] = field(default_factory=lambda: ["no", "yes"])
    left_out: dict[str, int] = field(
        default_factory=lambda: {"unknown_class": 0, "unknown_group": 0}
    )
    split_note: str = ""
    warnings: list[str] = field(default_factory=list)
    celeba: bool = False
    people: str = ""
    pixel_range: PixelRange | None = None
    split_of: dict[str, str] = field(default_factory=dict)

    def counts(self) -> dict[str, list[list[int]]]:
        """Return, for each split, the number of examples of each class in each group."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        shape = (len(self.classes), len(self.groups))
        return {
            name: count_cells(split.y.cpu().numpy(), split.a.cpu().numpy(), shape).tolist()
            for name, split in splits.items()
        }

    def to(self, device: torch.device) -> Self:
        """Return a data set whose batches are on `device`. The images move too, if they fit."""
        images = self.train.images
        if isinstance(images, torch.Tensor):
            images = images.to(device)
        else:
            images = data.move_images(images, device)

        def move_split(split: Split) -> Split:
            split_images = images if split.images is self.train.images else split.images
            return replace(split, images=split_images, y=split.y.to(device), a=split.a.to(device))

        return replace(
            self,
            train=move_split(self.train),
            validation=move_split(self.validation),
            test=move_split(self.test),
        )

    @property
    def names(self) -> metrics.Names:
        """The names of the task, the protected attribute, and their values."""
        return metrics.Names(self.task, self.protected, tuple(self.classes), tuple(self.groups))

    @property
    def title(self) -> str:
        """The task, the protected attribute and the data set, as a heading."""
        source = f"{self.name.upper()} (synthetic)" if self.synthetic else self.name
        return f"{self.task} by {self.protected}, on {source}"


def count_cells(y: Array, a: Array, shape: tuple[int, int]) -> Array:
    """Return the contingency table (classes, groups) of the rows in which both are known."""
    is_known = (y >= 0) & (a >= 0)
    cells = y[is_known] * shape[1] + a[is_known]
    return np.bincount(cells, minlength=math.prod(shape)).reshape(shape)


def build_dataset(
    samples: SampleTable,
    inputs: Array,
    *,
    content_hash: str,
    checksums: Array,
    perceptual_hashes: Array | None = None,
    image_size: int = 0,
    pixel_range: PixelRange | None = None,
) -> Dataset:
    """Build the data set for the first protected attribute of `samples`.

    Args:
        samples: The labels and the split.
        inputs: Each sample's pixels or features.
        content_hash: A hash of `inputs`, or of the files that they were decoded from.
        checksums: An int64 checksum of each sample's input.
        perceptual_hashes: Those of each sample's image, uint8 (n, 2, 32).
        image_size: The side of the crops, or 0 for features.
        pixel_range: The range by which images of more than 8 bits were scaled.
    """
    attribute = samples.attributes[0]
    y, a = samples.target.codes, attribute.codes
    is_usable = (y >= 0) & ((a >= 0) | (samples.split != VALIDATION))  # Validation needs groups.
    split = np.where(is_usable, samples.split, UNASSIGNED)
    has_repeated_people = has_repeats(samples.person_ids[split != UNASSIGNED])

    def build_split(split_code: int) -> Split:
        rows = np.flatnonzero(split == split_code)
        return Split(
            files=[samples.row_ids[row] for row in rows.tolist()],
            y=torch.tensor(y[rows]),
            a=torch.tensor(a[rows]),
            images=inputs,
            rows=torch.tensor(rows),
            size=image_size,
            person=samples.person_ids[rows] if has_repeated_people else None,
            checksums=checksums[rows],
            perceptual_hashes=None if perceptual_hashes is None else perceptual_hashes[rows],
        )

    # The fingerprints of stored runs treat a test row of unknown group as unassigned.
    fingerprint_split = np.where((a < 0) & (split == TEST), UNASSIGNED, split)
    labels = (y.tolist(), a.tolist(), fingerprint_split.tolist())
    person_splits = np.stack([samples.person_ids, split]).astype(np.int64)
    assignments = zip(samples.row_ids, samples.split.tolist(), strict=True)
    marker = samples.root / data.SYNTHETIC_MARKER
    return Dataset(
        name=marker.read_text().partition("\n")[0] if marker.exists() else samples.root.name,
        synthetic=marker.exists(),
        task=samples.target.name,
        protected=attribute.name,
        fingerprint=data.hash_json(content_hash, samples.row_ids, *labels),
        content=content_hash,
        people_digest=hashlib.sha256(person_splits.data).hexdigest(),
        train=build_split(TRAIN),
        validation=build_split(VALIDATION),
        test=build_split(TEST),
        classes=samples.target.categories,
        groups=attribute.categories,
        left_out=samples.excluded_counts,
        split_note=samples.split_note,
        warnings=samples.warnings,
        celeba=samples.is_celeba,
        people=samples.person_column,
        pixel_range=pixel_range,
        split_of={name: SPLIT_NAMES[code] for name, code in assignments if code != UNASSIGNED},
    )
