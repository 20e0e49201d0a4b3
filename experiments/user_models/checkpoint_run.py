"""A run of `tadet debias --classifier`: refit a checkpoint's last layer, test it, and save it."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import tadet
from tadet import data, train

from ..console import escape_control_characters, log, track_progress
from ..debias import pipeline
from ..debias.head_fitting import fit_head
from ..debias.inputs import RunSamples, resolve_default_data
from ..debias.run import DebiasConfig, complete_run, save_evaluation
from ..filesystem import acquire_lock, write_atomically
from ..predict.classifier_inference import InputBatch, compute_finite_logits, load_batches
from ..predict.inputs import NamedImage, raise_input_error
from ..pretrained.classifiers import ImageClassifier, load_classifier
from ..reports.refit_notes import list_large_cost_notes
from ..run_storage.files import CLASSIFIER_DIRECTORY, Record, finish_run
from ..source_hash import check_source_unedited, hash_modules
from ..tables.dataset import build_dataset
from ..tables.image_index import ImageIndex
from ..tables.loading import LoadOptions, load_image_samples
from ..tables.splits import check_cell_counts
from ..tabular.sample_table import VALIDATION
from .checkpoint_labels import check_above_chance, match_labels
from .checkpoint_split import assign_held_out_splits
from .forward_pass import use_evaluation_mode
from .head_search import Head, extract_features, find_head

FEATURE_CACHE_FORMAT = 1
DUPLICATE_SEARCH_IMAGE_SIZE = 32  # The image cache serves only to find duplicates.
HEAD_SEARCH_ROW_COUNT = 4


class ClassifierInputs(RunSamples):
    """A classifier, and the images on which it is refitted and tested.

    Args:
        config: The run's settings.

    Attributes:
        classifier: The loaded checkpoint.
        logit_indices: Its index of each class of the task.
    """

    unit = "images"
    reference_name = "original"
    has_risk = False

    def __init__(self, config: DebiasConfig) -> None:
        assert config.classifier is not None
        self.classifier = load_classifier(config.classifier, "--classifier")
        data_config = resolve_default_data(config.data_config, config.cache)
        # With `test_only`, no validation split is generated from the classifier's training rows.
        options = LoadOptions(size=DUPLICATE_SEARCH_IMAGE_SIZE, cache=config.cache, test_only=True)
        samples, images = load_image_samples(data_config, options)
        self.logit_indices = match_labels(self.classifier, samples, data_config.task, config.labels)
        assign_held_out_splits(samples, config.unseen)
        check_cell_counts(samples, test_only=True)
        super().__init__(samples, fitted_splits=[VALIDATION])
        self.dataset = build_dataset(
            samples, images.pixels, content_hash=images.content_hash, checksums=images.checksums
        )
        image_index = ImageIndex(Path(data_config.image_root or samples.root).expanduser())
        self._files = image_index.require_files(samples.row_ids)

    def load_batches(self, indices: Tensor) -> Iterator[InputBatch]:
        """Yield the samples at `indices`, preprocessed. An unreadable image is an error."""
        files = [self._files[index] for index in indices.tolist()]
        images = [NamedImage(file.path, file.open) for file in files]
        tracked_images = track_progress(images, "Computing features", unit="images")
        return load_batches(self.classifier, tracked_images, raise_input_error)


def refit_checkpoint(config: DebiasConfig) -> Path:
    """Refit and test `config.classifier`, unless that run has finished, and return its directory.

    Raises:
        ValueError: If the checkpoint or the data are invalid, or do not suit each other.
        OSError: If a file is missing, or the download fails.
    """
    check_source_unedited(__name__)
    device = train.select_device(config.device)
    inputs = ClassifierInputs(config)
    classifier = inputs.classifier
    classes = zip(inputs.logit_indices, inputs.samples.target.categories, strict=True)
    matches = [f"{classifier.class_names[index]} is {name}" for index, name in sorted(classes)]
    log.info(escape_control_characters(f"Labels of the classifier: {'; '.join(matches)}"))

    feature_key = data.hash_json(
        hash_modules(__name__),
        classifier.compute_digest(),
        inputs.dataset.content,
        [inputs.training_indices.tolist(), inputs.test_indices.tolist()],
    )
    label_arrays = [inputs.labels.a.tolist(), inputs.logit_indices]
    model_key = data.hash_json(feature_key, inputs.labels.names, label_arrays, config.seed)
    classifier.move_to(device)
    fit_and_save = partial(_fit_and_save, config, inputs, feature_key)
    return complete_run(config, inputs, model_key, fit_and_save)


def _fit_and_save(
    config: DebiasConfig, inputs: ClassifierInputs, feature_key: str, directory: Path
) -> None:
    """Refit the head, evaluate it, and write every file of the run."""
    classifier, labels = inputs.classifier, inputs.training_labels
    head = _find_classifier_head(inputs)
    pipeline.validate_training_data(head.layer.in_features, labels)  # Before the slow step.
    cache_path = data.get_cache_directory(config.cache) / f"features-{feature_key[:16]}.pt"
    features, test_features = _load_or_compute_features(inputs, head, cache_path)
    with torch.no_grad():
        logits = head.layer(features.to(head.layer.weight.device)).cpu()
    check_above_chance(classifier, logits, torch.tensor(inputs.logit_indices)[labels.y])

    log.info("Fitting the candidate heads")
    fit = fit_head(
        head.layer,
        features,
        labels,
        config.budget,
        seed=config.seed,
        logit_indices=inputs.logit_indices,
    )
    selection = fit.selection._replace(
        notes=fit.selection.notes + list_large_cost_notes(fit.selection.frontier)
    )
    fit.copy_into(head.layer)
    _save_classifier(classifier, directory / CLASSIFIER_DIRECTORY)

    # The model is final before any test label is used.
    scores = fit.compute_score(test_features), fit.compute_original_score(test_features)
    results = save_evaluation(directory, inputs, config, selection, *scores)
    results["infers_group"] = selection.selected is not selection.unconstrained
    finish_run(directory, inputs.dataset, results)


def _find_classifier_head(inputs: ClassifierInputs) -> Head:
    """Return the linear layer that computes the classifier's logits."""
    classifier = inputs.classifier
    batch, *_ = inputs.load_batches(inputs.training_indices[:HEAD_SEARCH_ROW_COUNT])
    compute_finite_logits(classifier, batch)
    try:
        with tadet.disable_tf32():
            return find_head(classifier.network, batch.inputs, len(batch.names))
    except ValueError as error:
        raise ValueError(
            f"{classifier.name} cannot be refitted, as no single linear layer computes its logits. "
            "A convolutional head and a pair of distillation heads are not supported. Omit "
            "--classifier to fit a new model, or fine-tune this one with tadet.make_loss."
        ) from error


def _load_or_compute_features(
    inputs: ClassifierInputs, head: Head, path: Path
) -> tuple[Tensor, Tensor]:
    """Return the head's input for the validation and the test rows, cached in the file `path`."""
    with acquire_lock(path.with_suffix(".lock")):
        if not path.exists():
            entry: Record = {
                "format": FEATURE_CACHE_FORMAT,
                "validation": _compute_features(inputs, head, inputs.training_indices),
                "test": _compute_features(inputs, head, inputs.test_indices),
            }
            write_atomically(path, torch.save, entry)
    try:
        entry = tadet.read_torch_file(path, "test", FEATURE_CACHE_FORMAT)
    except ValueError as error:
        raise ValueError(f"{error} Remove it, and it will be rebuilt.") from None
    return entry["validation"], entry["test"]


def _compute_features(inputs: ClassifierInputs, head: Head, indices: Tensor) -> Tensor:
    """Return the head's input (rows, features) for the samples at `indices`."""
    network = inputs.classifier.network
    with use_evaluation_mode(network), tadet.disable_tf32():
        features = [
            extract_features(network, head, batch.inputs, len(batch.names))
            for batch in inputs.load_batches(indices)
        ]
    return torch.cat(features)


def _save_classifier(classifier: ImageClassifier, directory: Path) -> None:
    """Write the checkpoint to `directory`, replacing any that an interrupted run left there."""
    if directory.exists():
        shutil.rmtree(directory)
    classifier.save(directory)
