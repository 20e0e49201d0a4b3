"""Matches a checkpoint's outputs to the classes of a task, by name and never by position."""

import numpy as np
from torch import Tensor

import tadet

from ..audit.prediction_decoding import PredictionDecoder
from ..console import format_percent, format_truncated_list
from ..pretrained.classifiers import ImageClassifier
from ..tabular.sample_table import SampleTable
from ..tabular.values import normalize_name

STANDARD_ERROR_COUNT = 3  # How far below chance an accuracy must be to prove a mismatch.


def match_labels(
    classifier: ImageClassifier, samples: SampleTable, task: str, labels: str | None
) -> list[int]:
    """Return the classifier's index of each class of the task.

    Args:
        classifier: The classifier.
        samples: The samples, whose target has the task's classes.
        task: The value of --task.
        labels: The value of --labels, which replaces the checkpoint's names.

    Raises:
        ValueError: Unless the classifier's classes and the task's correspond one to one.
    """
    target = samples.target
    classes = f"--task {target.name} ({format_truncated_list(target.categories, 10)})"
    names = classifier.class_names
    if classifier.is_multi_label and len(classifier.label_names) > 1:
        raise ValueError(f"{classifier.name} is multi-label, but a refit needs exclusive classes.")
    if len(names) != len(target.categories):
        raise ValueError(
            f"{classifier.name} has {len(names):,} classes ({format_truncated_list(names)}), but "
            f"{classes} has {len(target.categories)}. Pass the --task that it was trained for, or "
            "omit --classifier to fit a new model."
        )
    example = ",".join(target.categories)
    hint = f"Pass each output's class in the classifier's order, as in --labels {example}."
    if labels is not None:
        names = [name.strip() for name in labels.split(",")]
    elif not classifier.has_label_names:
        raise ValueError(f"{classifier.name} does not name its outputs. {hint}")

    codes = _decode_names(names, samples, task)
    if sorted(codes) != list(range(len(target.categories))):
        source = classifier.name if labels is None else "--labels"
        raise ValueError(
            f"The labels of {source} ({format_truncated_list(names, 10)}) are not the classes of "
            f"{classes}. {hint}"
        )
    return np.argsort(codes).tolist()


def _decode_names(names: list[str], samples: SampleTable, task: str) -> list[int]:
    """Return the task's class for each of `names`, or nothing if they do not cover the task."""
    decoder = PredictionDecoder(samples.get_table(), task or samples.target.name, samples.target)
    if code_by_name := decoder.match_model_classes(names):
        return [code_by_name[name] for name in names]
    if decoder.has_positive_class:  # A label such as "smiling" is yes in the column Smiling.
        return [int(normalize_name(name) == normalize_name(samples.target.name)) for name in names]
    return []


def check_above_chance(classifier: ImageClassifier, logits: Tensor, y: Tensor) -> None:
    """Raise ValueError if `logits` predict `y` significantly worse than guessing does.

    A refit would correct mismatched labels, and so silently change what each output means.

    Args:
        classifier: The classifier, for the message.
        logits: Its output (n, labels).
        y: The classifier's index of each row's class. Every class occurs.
    """
    class_sizes = y.bincount()
    recalls = y.bincount(tadet.decide(logits.squeeze(1)).eq(y).float()) / class_sizes
    class_count = len(class_sizes)
    max_standard_error = float((0.25 / class_sizes).sum().sqrt()) / class_count
    mean_recall = float(recalls.mean())
    if mean_recall + STANDARD_ERROR_COUNT * max_standard_error < 1 / class_count:
        raise ValueError(
            f"{classifier.name} has a mean recall of {format_percent(mean_recall)}% on the "
            "validation rows, which is worse than guessing, so its outputs are matched to the "
            "wrong classes. Pass each output's class in the classifier's order, with --labels."
        )
