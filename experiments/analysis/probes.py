"""Linear probes, one for each class, that predict the group from a model's representations."""

import math

import torch
from torch import Tensor

import tadet
from tadet import metrics, train

from .. import catalogue, console, linear_models
from ..pretrained.finetuning import LastBlocks
from ..run_storage import Record, RunRecord
from ..tables.dataset import Dataset, Split
from .run_data import DEFAULT_LOCATION, DataLocation, load_run_dataset

BATCH_SIZE = 32
L2_PENALTY = 0.01
REPRESENTATIONS = ("class query", "features")


@torch.no_grad()
def extract_representations(model: tadet.Model, split: Split, options: Record) -> dict[str, Tensor]:
    """Return the features (N, D) of `split`, and the class token's query if `model` has one.

    Args:
        model: A trained model.
        split: The examples.
        options: The result of `tadet.get_layer_options`.
    """
    model.to(split.y.device).eval()
    dtype = train.select_dtype(split.y.device)
    queries = []
    features = []
    batch_count = math.ceil(len(split) / BATCH_SIZE)
    for x, _, _ in console.track_progress(split.batches(BATCH_SIZE), "Extracting", batch_count):
        outputs = train.run_model(model, x, dtype, **options)
        features.append(outputs.features)
        if outputs.q.numel():
            # A view would keep the queries of every patch in memory.
            queries.append(outputs.q[:, :, -1].flatten(1).clone())
    batches_by_name = zip(REPRESENTATIONS, (queries, features), strict=True)
    return {name: torch.cat(batches) for name, batches in batches_by_name if batches}


def predict_groups(
    train_x: Tensor, train_split: Split, test_x: Tensor, test_y: Tensor, group_count: int
) -> Tensor:
    """Return each test example's group, as the group-balanced probe of its class predicts it."""
    predicted = torch.zeros_like(test_y)
    for label in train_split.y.unique():
        in_class = train_split.y == label
        a = train_split.a[in_class]
        weights = len(a) / (len(a.unique()) * a.bincount()[a])
        probe = linear_models.fit_logistic_regression(
            train_x[in_class], a, group_count, L2_PENALTY, sample_weights=weights
        )
        predicted[test_y == label] = tadet.decide(probe.score(test_x[test_y == label]))
    return predicted


def evaluate_probes(
    model: tadet.Model, dataset: Dataset, layer: int | None = None
) -> dict[str, metrics.Estimate]:
    """Return the probes' balanced accuracy on the test split, for each representation.

    Args:
        model: A trained model.
        dataset: The probes are fitted on the training examples of known group.
        layer: The block to read, from 1. The default is the last.
    """
    options = tadet.get_layer_options(model, layer)
    train_split = dataset.train.known()
    test = dataset.test.known()
    test_representations = extract_representations(model, test, options)
    # The group is the target here, and the class defines the cells.
    names = metrics.Names(dataset.protected, dataset.task, dataset.groups, dataset.classes)
    accuracies = {}
    for name, train_x in extract_representations(model, train_split, options).items():
        test_x = test_representations[name]
        predicted = predict_groups(train_x, train_split, test_x, test.y, len(dataset.groups))
        estimates = metrics.intervals(
            test.a.cpu(), predicted.cpu(), test.y.cpu(), names=names, person=test.person
        )
        accuracies[name] = estimates["balanced_accuracy"]
    return accuracies


def skip_frozen_layers(
    model: tadet.ViT, dataset: Dataset, config: Record, layer: int | None
) -> tuple[tadet.Model, Dataset]:
    """Return the trained blocks of a pretrained run, and their cached inputs.

    `model` and `dataset` are returned unchanged if no layer is frozen, if `layer` is frozen, or if
    the model name in the run's `config` now refers to other weights.
    """
    learn = str(config["learn"])
    trained_block_count = int(learn) if learn.isdecimal() else 1
    frozen_layer_count = model.layers - trained_block_count
    if learn == "all" or (layer is not None and layer <= frozen_layer_count):
        return model, dataset
    flags = {name: config[name] for name in ("task", "protected", "model", "image_size", "cache")}
    network = catalogue.create(pretrained=True, learn=str(trained_block_count), **flags).network
    if network.get_identity()["checkpoint"] != config["start"]["checkpoint"]:
        return model, dataset
    model_config: Record = model.shape
    last_blocks = LastBlocks(**model_config)
    last_blocks.load_state_dict(model.state_dict())
    last_blocks.frozen_layer_count = frozen_layer_count
    return last_blocks, network.prepare_dataset(dataset)


def probe_run(
    run: RunRecord, layer: int | None = None, location: DataLocation = DEFAULT_LOCATION
) -> dict[str, metrics.Estimate]:
    """Return `evaluate_probes` for the model and the dataset of `run`.

    Raises:
        ValueError: `layer` is out of range, or the run has no training split.
    """
    model = tadet.load(run.directory)
    tadet.get_layer_options(model, layer)  # Validates `layer` before any image is read.
    dataset = load_run_dataset(run, model, location)
    if not len(dataset.train):
        raise ValueError(f"{run.directory} only scored a model, so it has no training split.")
    if run.config.get("network") == "pretrained" and isinstance(model, tadet.ViT):
        model, dataset = skip_frozen_layers(model, dataset, run.config, layer)
    return evaluate_probes(model, dataset, layer)
