"""The data of `tadet debias`, from images or features, and the input of its feature models."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tadet
from tadet import data, metrics, train

from ..console import format_truncated_list, log, track_progress
from ..pretrained.activation_cache import ActivationCache
from ..pretrained.checkpoints import Checkpoint, load_checkpoint
from ..tables import features as feature_files
from ..tables.celeba import resolve_data_path
from ..tables.dataset import Dataset, build_dataset
from ..tables.duplicates import compute_row_checksums, is_collision_unlikely, record_training_images
from ..tables.loading import LoadOptions, load_image_samples
from ..tables.splits import SPLIT_TITLES, check_cell_counts
from ..tabular.column_roles import get_row_ids, make_row_labels
from ..tabular.data_config import DataConfig
from ..tabular.grouping import has_repeats
from ..tabular.readers import read_table
from ..tabular.sample_table import TEST, TRAIN, UNASSIGNED, VALIDATION, SampleTable
from ..tabular.values import is_image_name
from ..torchless import Array
from .labels import LabelTensors
from .model import FairModel, FeatureModel, FrozenBackbone, PhotoModel
from .pipeline import use_seed, validate_training_data
from .readers import TokenView
from .split_reassignment import reassign_labeled_people

# The float16 rounding of cached tokens cannot reverse a larger margin between two probabilities.
LOW_MARGIN = 0.02
RESCORING_BATCH_SIZE = 16


class SplitTokens(NamedTuple):
    """The tokens of the training and the test rows, and fields for results.json on their origin."""

    training: TokenView
    test: TokenView
    result_fields: dict[str, Any]


class RunSamples:
    """The labels of a run, and the rows on which it is fitted and tested.

    Args:
        samples: The samples, whose split is complete.
        fitted_splits: The splits that cross-fitting pools.
        notes: Sentences on the split, for the report.

    Attributes:
        unit: What a row is, in the plural.
        reference_name: The name of the model with which the selected one is compared.
        has_risk: Whether the selected model also outputs that model's probabilities.
        dataset: The splits, as a run directory records them. Set by the subclass.
    """

    unit: ClassVar[str]
    reference_name: ClassVar[str] = "plain"
    has_risk: ClassVar[bool] = True
    dataset: Dataset

    def __init__(
        self, samples: SampleTable, fitted_splits: Sequence[int], notes: Sequence[str] = ()
    ) -> None:
        self.samples = samples
        self.fitted_splits = fitted_splits
        self.notes = list(notes)
        self.labels = _build_label_tensors(samples)
        self.split = np.where(samples.target.codes >= 0, samples.split, UNASSIGNED)
        self.training_indices = torch.from_numpy(np.flatnonzero(np.isin(self.split, fitted_splits)))
        self.test_indices = torch.from_numpy(np.flatnonzero(self.split == TEST))
        self.training_labels = self.labels.select_rows(self.training_indices)

    def describe_fitted_splits(self) -> str:
        """Return the names of the splits on which the model is fitted."""
        return " and ".join(SPLIT_TITLES[split] for split in self.fitted_splits)

    def build_predictions(self, indices: Tensor, score: Tensor) -> list[metrics.Predictions]:
        """Return the predictions that `score` makes for the rows at `indices`, by attribute."""
        row_ids = [self.samples.row_ids[index] for index in indices.tolist()]
        predictions = self.labels.select_rows(indices).build_predictions(score, row_ids)
        if has_repeats(self.labels.person_ids):
            return predictions
        return [p._replace(person=None) for p in predictions]


class DebiasInputs(RunSamples, ABC):
    """The samples of a run that fits a new model, on the training and validation splits.

    Attributes:
        token_key: A JSON value that determines the tokens, given `dataset`. Set by the subclass.
    """

    token_key: Any

    def __init__(self, samples: SampleTable) -> None:
        reassignment = reassign_labeled_people(samples)
        super().__init__(samples, (TRAIN, VALIDATION), reassignment.notes)
        if not reassignment.is_applied:
            check_cell_counts(samples)

    def compute_fingerprint(self) -> str:
        """Return a hash of everything in the data that the fitted base learners depend on."""
        arrays = [self.labels.a.numpy(), self.labels.person_ids, self.split]
        values = [array.tolist() for array in arrays]
        return data.hash_json(self.dataset.fingerprint, self.labels.names, values, self.token_key)

    @abstractmethod
    def build_model(self) -> FairModel:
        """Return an unfitted model, which records the checksums of the training rows."""

    @abstractmethod
    def load_tokens(self, model: Any) -> SplitTokens:
        """Return the input of the base learners of `model`, which is from `build_model`."""

    def get_precision(self) -> str:
        """Return the precision in which this process computes the training rows' tokens."""
        return "float32"

    def compute_test_outputs(self, model: Any, cell_scores: Tensor) -> tadet.Outputs:
        """Return the outputs of the fitted `model`, given the test rows' `cell_scores`."""
        return model.forward_from_cell_scores(cell_scores)


def _build_label_tensors(samples: SampleTable) -> LabelTensors:
    """Return the labels of all `samples`. Raise ValueError if an attribute is repeated."""
    target = samples.target
    names: list[metrics.Names] = []
    for attribute in samples.attributes:
        if any(attribute.name == earlier.protected for earlier in names):
            raise ValueError(f"--protected {attribute.name} is given twice.")
        names.append(
            metrics.Names(target.name, attribute.name, target.categories, attribute.categories)
        )
    groups = np.stack([attribute.codes for attribute in samples.attributes])
    return LabelTensors(
        torch.tensor(target.codes), torch.tensor(groups), samples.person_ids, tuple(names)
    )


# ---- Images ----
def resolve_default_data(config: DataConfig, cache: str | None) -> DataConfig:
    """Return `config`, with synthetic faces in the directory `cache` if it has no path."""
    if config.paths:
        return config
    log.warning("No CelebA was found, so this run uses synthetic faces.")
    return replace(config, paths=[resolve_data_path(None, cache)])


def open_token_cache(checkpoint: Checkpoint, cache: str | None, device: str) -> ActivationCache:
    """Return the cache of the tokens of `checkpoint`, which `tadet slices` shares."""
    with use_seed(0):  # The unused head is initialized at random, and is stored in model.pt.
        backbone = FrozenBackbone(checkpoint.build_vit())
    return ActivationCache(
        layers=backbone,
        key=checkpoint.digest,
        image_size=checkpoint.model_config["image_size"],
        directory=data.get_cache_directory(cache),
        device=train.select_device(device),
    )


class ImageInputs(DebiasInputs):
    """Images, as the tokens of a frozen pretrained backbone.

    Args:
        config: The table and its columns. With no path, synthetic faces are used.
        model: The name or the directory of the backbone's checkpoint.
        image_size: The side of the backbone's input.
        cache: The value of --cache.
        device: The value of --device.
    """

    unit = "images"

    def __init__(
        self,
        config: DataConfig,
        model: str,
        image_size: int,
        cache: str | None = None,
        device: str = "auto",
    ) -> None:
        self.checkpoint = load_checkpoint(model, image_size)
        self.token_cache = open_token_cache(self.checkpoint, cache, device)
        config = resolve_default_data(config, cache)
        samples, self.images = load_image_samples(config, LoadOptions(size=image_size, cache=cache))
        super().__init__(samples)
        self.dataset = build_dataset(
            samples,
            self.images.pixels,
            content_hash=self.images.content_hash,
            checksums=self.images.checksums,
            image_size=image_size,
            pixel_range=self.images.pixel_range,
        )
        self.token_key = [self.checkpoint.digest, image_size]

    def build_model(self) -> PhotoModel:
        """Return an unfitted model with the pretrained backbone."""
        model = PhotoModel(
            network=self.checkpoint.model_config,
            classes=self.labels.class_count,
            groups=self.labels.group_counts,
            image_size=self.token_cache.image_size,
            grid=True,
        )
        model.frozen.load_state_dict(self.token_cache.layers.state_dict())
        rows = self.training_indices.numpy()
        hashes = self.images.perceptual_hashes[rows]
        record_training_images(model, self.images.checksums[rows], hashes)
        return model

    def load_tokens(self, model: PhotoModel) -> SplitTokens:
        """Return the cached tokens. The test images run in float32, as they do in model.pt."""
        training = self.token_cache.load(self.images, self.training_indices.numpy())
        test = self.token_cache.load(self.images, self.test_indices.numpy(), exact=True)
        return SplitTokens(
            training=TokenView(training, np.arange(len(training))),
            test=TokenView(test, np.arange(len(test))),
            result_fields={
                "frozen_precision": training.precision,
                "model_revision": self.checkpoint.revision,
            },
        )

    def get_precision(self) -> str:
        """Return the fastest precision in which the device runs the backbone."""
        return self.token_cache.select_precision()

    def compute_test_outputs(self, model: PhotoModel, cell_scores: Tensor) -> tadet.Outputs:
        """Recompute low-margin rows from their pixels, so each prediction is that of model.pt."""
        score = model.forward_from_cell_scores(cell_scores).score
        largest, second_largest = tadet.probabilities(score).topk(2).values.T
        indices = (largest - second_largest < LOW_MARGIN).nonzero()[:, 0]
        if len(indices):
            batches = self.dataset.test.batches(RESCORING_BATCH_SIZE, indices)
            exact_scores = [
                model.compute_cell_scores(model.frozen(images))
                for images, _, _ in track_progress(batches, "Rescoring", unit="batch")
            ]
            cell_scores = cell_scores.index_copy(0, indices, torch.cat(exact_scores))
        return model.forward_from_cell_scores(cell_scores)


# ---- Features ----
class FeatureInputs(DebiasInputs):
    """Another model's features. The arguments are those of `load_feature_samples`."""

    unit = "rows"

    def __init__(self, config: DataConfig, source: str) -> None:
        samples, self.features, self.columns = feature_files.load_feature_samples(config, source)
        super().__init__(samples)
        self.checksums = compute_row_checksums(self.features)
        digest = hashlib.sha256(self.features.data).hexdigest()
        self.dataset = build_dataset(
            samples,
            self.features,
            content_hash=data.hash_json(self.features.shape, digest),
            checksums=self.checksums,
        )
        self.token_key = self.columns

    def build_model(self) -> FeatureModel:
        """Return an unfitted model that scales its input by the training rows' statistics."""
        labels = self.training_labels
        validate_training_data(self.features.shape[1], labels)  # Before allocating its weights.
        rows = self.training_indices.numpy()
        model = FeatureModel.from_features(
            self.features[rows], labels.class_count, labels.group_counts, self.columns
        )
        model.trained_on = self._compute_training_checksums(rows)
        return model

    def _compute_training_checksums(self, rows: Array) -> list[int]:
        """Return checksums of `rows`. One that may recur by chance is salted with its ids."""
        is_distinctive = is_collision_unlikely(self.features, self.checksums)[rows]
        common_rows = rows[~is_distinctive]
        row_ids = [self.samples.row_ids[row] for row in common_rows]
        all_labels = make_row_labels(self.samples.source_row_count)
        row_labels = [all_labels[index] for index in self.samples.row_indices[common_rows]]
        checksums = set(self.checksums[rows[is_distinctive]].tolist())
        for salts in (row_ids, row_labels):
            checksums.update(compute_row_checksums(self.features[common_rows], salts).tolist())
        return sorted(checksums)

    def load_tokens(self, model: FeatureModel) -> SplitTokens:
        """Return the features, scaled by `model`, as one token a row."""
        tokens = model.build_token_view(self.features)
        training = tokens.select_rows(self.training_indices)
        return SplitTokens(training, tokens.select_rows(self.test_indices), result_fields={})


class PredictionInputs(NamedTuple):
    """The rows that `tadet predict` passes to a `FeatureModel`."""

    features: Array
    row_ids: list[str]
    id_column: str  # The column of `row_ids`, or "" if they are file names or row numbers.
    in_training_set: list[bool]


def load_prediction_inputs(paths: Sequence[Path], model: FeatureModel) -> PredictionInputs:
    """Read a table with the columns of `model`, or a .npy file and an optional table of row ids.

    Raises:
        ValueError: If `paths` is neither of those, or does not have the features of `model`.
    """
    if len(paths) > (2 if feature_files.is_npy_path(paths[0]) else 1):
        raise ValueError(
            f"This model takes one table, or one .npy file and a table that names its rows, "
            f"but {len(paths)} paths were given."
        )
    if feature_files.is_npy_path(paths[0]):
        features = _read_npy_input(paths[0], model)
        id_column, row_ids = "", make_row_labels(len(features))
        if len(paths) == 2:
            id_column, row_ids = get_row_ids(read_table(paths[1], ["id", "file"]))
            feature_files.check_row_count(paths[0], len(features), paths[1], len(row_ids))
    else:
        _check_table_input(paths[0], model)
        table = read_table(paths[0], model.columns)
        id_column, row_ids = get_row_ids(table, set(map(table.find_column, model.columns)))
        features = feature_files.read_feature_columns(table, model.columns)

    # The three kinds of checksum that `FeatureInputs` records.
    salt_lists: list[Sequence[str]] = [(), row_ids, make_row_labels(len(features))]
    checksums = [compute_row_checksums(features, salts) for salts in salt_lists]
    in_training_set = np.isin(checksums, model.trained_on).any(axis=0)
    return PredictionInputs(features, row_ids, id_column, list(map(bool, in_training_set)))


def _read_npy_input(path: Path, model: FeatureModel) -> Array:
    """Return all rows of the .npy file `path`, which must have the width of `model`."""
    array = feature_files.open_npy(path)
    if array.shape[1] != model.width:
        raise ValueError(
            f"{path} has {array.shape[1]:,} features a row, but the model takes {model.width:,}."
        )
    return feature_files.read_npy_rows(array, np.arange(len(array)), path)


def _check_table_input(path: Path, model: FeatureModel) -> None:
    """Raise ValueError if `model` has no columns, or if `path` holds images."""
    if not model.columns:
        raise ValueError(
            f"{path} is not a .npy file. This model takes one with {model.width:,} features a row, "
            "from the model that computed its training features."
        )
    if path.is_dir() or is_image_name(str(path)) or path.suffix.lower() == ".zip":
        raise ValueError(
            f"{path} is not a table. This model takes no images, but a table with the columns "
            f"{format_truncated_list(model.columns)}."
        )
