"""The effect of int8 on each cell of a run's held-out images. It can harm small groups most."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import tadet
from tadet import data, metrics

from .. import stats
from ..analysis.run_data import build_run_data_config
from ..console import format_truncated_list, log, track_progress
from ..predict.inference import BATCH_SIZE
from ..predict.inputs import NamedImage, decode_images, raise_input_error
from ..pretrained.quantization import create_session
from ..run_storage import RunRecord
from ..tables.celeba import get_data_root, get_table_root, resolve_data_path
from ..tables.duplicates import TrainingImageIndex
from ..tables.image_index import ImageIndex
from ..tables.samples import read_data_table
from ..torchless import Array
from .onnx_export import ExportWrapper

MIN_EFFECT_SIZE = 0.01  # With enough images, even a negligible change excludes 0.
MIN_COHEN_KAPPA = 0.25  # Different images with the same names agree with a run only by chance.

AttributePredictions = tuple[metrics.Names, metrics.Predictions]


class HeldOutData(NamedTuple):
    """The examples of a run that are not in its model's training set."""

    attributes: list[AttributePredictions]  # The stored predictions, by each protected attribute.
    images: dict[str, NamedImage]  # By the file name in those predictions.


class MetricChange(NamedTuple):
    """The change from float32 to int8 of one cell's recall, or of EO if `cell` is None."""

    names: metrics.Names
    cell: tuple[int, int] | None  # The class index and the group index.
    image_count: int
    float32_value: float
    change: metrics.Estimate

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0, and the change exceeds the minimum effect size."""
        direction = stats.classify_change(self.change)
        excludes_zero = direction in (stats.Direction.HIGHER, stats.Direction.LOWER)
        return excludes_zero and abs(self.change.value) > MIN_EFFECT_SIZE


def load_held_out_data(run: RunRecord, model: tadet.Model, image_root: Path | None) -> HeldOutData:
    """Find the held-out images of `run`, under `image_root` or else where the run read them.

    Raises:
        FileNotFoundError: If an image is missing.
        ValueError: If a cell has too few people to detect a change.
    """
    stored = _load_stored_predictions(run)
    file_names = sorted({file for _, predictions in stored for file in predictions.files or []})
    training_images = TrainingImageIndex(model.trained_on, model.trained_on_hashes)
    side = data.get_cache_image_size(model.image_size)
    images = {
        file: image
        for file, image in _find_images(run, file_names, image_root).items()
        if not training_images.contains_file(image.open, side, model.pixel_range)
    }
    attributes = []
    for names, predictions in stored:
        rows = np.flatnonzero([file in images for file in predictions.files or []])
        predictions = stats.grouped(stats.select_rows(predictions, rows))
        _check_cell_sizes(predictions, names)
        attributes.append((names, predictions))
    return HeldOutData(attributes, images)


def evaluate_int8_model(
    wrapper: ExportWrapper, serialized_model: bytes, held_out: HeldOutData
) -> list[MetricChange]:
    """Return each attribute's metric changes from `wrapper` to `serialized_model`.

    Raises:
        ValueError: If `wrapper` does not reproduce the run's stored predictions.
    """
    log.info(f"Predicting {len(held_out.images):,} held-out images in float32 and in int8")
    classes = _predict_in_both_precisions(wrapper, serialized_model, list(held_out.images.values()))
    classes_by_file = dict(zip(held_out.images, classes, strict=True))
    changes = []
    for names, stored in held_out.attributes:
        float32, int8 = np.array([classes_by_file[file] for file in stored.files or []]).T
        if not _has_min_agreement(float32, stored.prediction, len(names.classes)):
            raise ValueError(
                "The images have the names of the run's held-out images, but do not reproduce "
                "its predictions. Pass the directory or zip archive of the run's images as --data."
            )
        before = stored._replace(prediction=float32)
        after = stored._replace(prediction=int8)
        changes += compute_metric_changes(before, after, names)
    return changes


def compute_metric_changes(
    before: metrics.Predictions, after: metrics.Predictions, names: metrics.Names
) -> list[MetricChange]:
    """Return the change of each cell's recall, and then of EO, by a paired cluster bootstrap.

    The cells' percentile intervals have a Bonferroni correction, for 95% simultaneous coverage.
    """
    samples = metrics.sample_bootstrap([before, after], names, draws=5000)
    recall = samples.observed  # (2, classes, groups)
    cells = np.argwhere(samples.sizes > 0).tolist()
    tail = 0.025 / len(cells)
    changes = []
    for k, g in cells:
        differences = samples.recall[:, 1, k, g] - samples.recall[:, 0, k, g]
        bounds = np.quantile(differences, [tail, 1 - tail])
        change = metrics.make_estimate(recall[1, k, g] - recall[0, k, g], bounds, minimum=-1)
        changes.append(MetricChange(names, (k, g), samples.sizes[k, g], recall[0, k, g], change))
    float32_eo, _ = metrics.compute_metrics(recall, samples.sizes)["equalized_odds"]
    eo_change = metrics.compute_change_estimates(samples)["equalized_odds"]
    return [*changes, MetricChange(names, None, samples.sizes.sum(), float32_eo, eo_change)]


def _load_stored_predictions(run: RunRecord) -> list[AttributePredictions]:
    """Load the validation and test rows, or only the test rows of `debias`, which fits the rest."""
    if run.includes_plain_model:
        attributes = enumerate(run.attributes)
        return [(attribute.names, run.load_predictions(index)) for index, attribute in attributes]
    splits = [run.load_split(split) for split in ("validation", "test") if run.has_split(split)]
    return [(run.names, stats.concatenate_predictions(splits))]


def _find_images(
    run: RunRecord, file_names: list[str], image_root: Path | None
) -> dict[str, NamedImage]:
    """Map each of `file_names` to its image."""
    location = image_root or run.config.get("images") or run.config["data"]
    path = resolve_data_path(location, run.config.get("cache"))
    is_table = path.is_file() and path.suffix.lower() != ".zip"
    root = get_data_root(path) if is_table else path
    if run.config.get("joined") and not (image_root or run.config.get("images")):
        root = get_table_root(read_data_table(build_run_data_config(run)))
    files = zip(file_names, ImageIndex(root).find_files(file_names), strict=True)
    images = {name: NamedImage(file.path, file.open) for name, file in files if file}
    missing = [name for name in file_names if name not in images]
    if missing:
        raise FileNotFoundError(
            f"--int8 is validated on the run's {len(file_names):,} held-out images, but {root} "
            f"lacks {format_truncated_list(missing, 3)}. "
            "Pass their directory or zip archive as --data."
        )
    return images


def _check_cell_sizes(predictions: metrics.Predictions, names: metrics.Names) -> None:
    """Raise ValueError if a cell has too few people."""
    is_small = stats.count_cell_people(predictions, names) < stats.MIN_CELL_PEOPLE
    small_cells = [stats.format_cell_name(names, k, g) for k, g in np.argwhere(is_small)]
    if small_cells:
        raise ValueError(
            f"--int8 cannot be validated: fewer than {stats.MIN_CELL_PEOPLE} held-out people are "
            f"in {format_truncated_list(small_cells)}. Export without --int8."
        )


@torch.no_grad()
def _predict_in_both_precisions(
    wrapper: ExportWrapper, serialized_model: bytes, images: list[NamedImage]
) -> Array:
    """Return the classes (images, 2) that `wrapper` and `serialized_model` predict."""
    session = create_session(serialized_model, torch.get_num_threads())
    examples = decode_images(images, wrapper.model, raise_input_error)
    tracked_examples = track_progress(examples, "Validating int8", len(images), "image")
    batches = []
    for batch in itertools.batched(tracked_examples, BATCH_SIZE, strict=False):
        pixels = np.stack([example.values for example in batch])
        float32, *_ = wrapper(torch.from_numpy(pixels))
        (int8,) = session.run(["probabilities"], {"pixels": pixels})
        batches.append(np.stack([float32.numpy(), int8], axis=1))
    probabilities = np.concatenate(batches)  # (images, 2, classes)
    if not np.isfinite(probabilities).all():
        raise ValueError("The model's scores are not finite, so --int8 cannot be validated.")
    return probabilities.argmax(axis=2)


def _has_min_agreement(left: Array, right: Array, class_count: int) -> bool:
    """Return whether Cohen's kappa of two predictions is at least `MIN_COHEN_KAPPA`."""
    left_fractions = np.bincount(left, minlength=class_count) / len(left)
    right_fractions = np.bincount(right, minlength=class_count) / len(right)
    chance_agreement = left_fractions @ right_fractions
    excess_agreement = np.mean(left == right) - chance_agreement
    # Not a division, since `chance_agreement` is 1 for a constant prediction.
    return bool(excess_agreement >= MIN_COHEN_KAPPA * (1 - chance_agreement))
