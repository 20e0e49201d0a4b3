"""`tadet.refit_head`, which refits the last linear layer of a module under fairness constraints."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch import Tensor, nn

import tadet

from .. import console
from ..debias.candidates import Candidate
from ..debias.head_fitting import fit_head
from ..debias.label_encoding import encode_labels, order_classes
from ..debias.labels import LabelTensors
from ..reports import refit_notes
from ..tabular.array_likes import is_missing
from ..tabular.encoding import EncodedColumn, format_label, look_up_codes
from ..verdicts import Budget
from .forward_pass import check_module, use_evaluation_mode
from .head_search import Head, extract_features, find_head
from .loader_rows import LoaderLabels, find_classes

HEADLINES = {
    True: ["The constraints are satisfied out of fold."],
    False: ["The constraints are not satisfied out of fold by the required margin."],
    None: [],
}


class HeadMetrics(NamedTuple):
    """A head's metrics on the loader's rows. With several attributes, each is the worst value."""

    equalized_odds: float
    balanced_accuracy: float
    worst_group_accuracy: float
    accuracy: float


@dataclass(frozen=True, repr=False)
class RefitResult:
    """The result of `tadet.refit_head`. Print it to compare the new head with the original.

    Attributes:
        model: A copy of the model, in which only the head's parameters differ.
        met: Whether the constraints are satisfied out of fold by their margin, or None if there
            are no constraints.
        frontier: The out-of-fold metrics of each candidate head. The first is the original.
        head: The name of the refitted layer.
        original: The metrics of the original model.
        refitted: The out-of-fold metrics of `model`.
        notes: Why a constraint is not satisfied, and what to try if its cost is large.
    """

    model: nn.Module
    met: bool | None
    frontier: list[dict[str, Any]]
    head: str
    original: HeadMetrics
    refitted: HeadMetrics
    notes: list[str]

    def __repr__(self) -> str:
        changes = np.subtract(self.refitted, self.original)
        rows = [
            ["", "EO", "BA", "Worst-group accuracy", "Accuracy"],
            ["Original", *map(console.format_percent, self.original)],
            ["Refitted, out of fold", *map(console.format_percent, self.refitted)],
            ["Change", *(console.format_percent(change, "+") for change in changes)],
        ]
        sentences = console.wrap_sentences(HEADLINES[self.met] + self.notes)
        return f"{console.format_table(rows)}\n{sentences}".rstrip()


def refit_head(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    max_eo: float | None = None,
    min_recall: float | None = None,
    min_group_recall: float | None = None,
    min_ba: float | None = None,
    at_least: Mapping[str, float] | None = None,
    max_gap: Mapping[str, float] | None = None,
    strict: bool = False,
    pos_label: Any = None,
    classes: Sequence[Any] | None = None,
    head: str | nn.Linear | None = None,
    random_state: Any = 0,
) -> RefitResult:
    """Return a copy of `model` with the most accurate last layer that satisfies the constraints.

    The copy has the same class and `state_dict` keys, and needs neither the groups nor this
    package to predict. Its logits are for decisions, and are not calibrated. Limits are fractions.
    There is a warning if a constraint is not satisfied, or costs much accuracy.

    Args:
        model: A classifier whose logits come from an `nn.Linear`. It is not modified.
        loader: Yields batches as for `tadet.audit_model`, of rows that `model` was not trained on.
        max_eo: Maximum equalized odds difference.
        min_recall: Minimum recall of the positive class, over all groups together.
        min_group_recall: Minimum recall of the positive class, in every group.
        min_ba: Minimum balanced accuracy.
        at_least: Minimum of each rate in every group, such as `{"specificity": 0.6}`. The key
            `"recall:CLASS"` names a class other than the positive one.
        max_gap: Maximum difference between groups in each rate.
        strict: Whether to double the margin of standard errors by which each limit must be met.
        pos_label: The positive class. Optional if the classes are 0 and 1.
        classes: The value of `y` for each class, in the order of the logits. By default, integers
            are class indices, and strings are the model's own label names.
        head: The layer to refit, or its name. It is required if a sigmoid, a softmax or a
            temperature follows that layer, or if `model` returns several tensors.
        random_state: Seed of the folds.

    Returns:
        A `RefitResult`, with the new `model`, `met`, `frontier`, and the metrics of both models.

    Raises:
        ValueError: If the loader, the labels or a constraint is invalid, an output is not finite,
            or no linear layer computes the logits.
    """
    check_module("model", model)
    budget = Budget(
        max_eo=max_eo,
        min_recall=min_recall,
        min_group_recall=min_group_recall,
        min_ba=min_ba,
        strict=strict,
        at_least=at_least,
        max_gap=max_gap,
    )
    seed = int(check_random_state(random_state).randint(2**31))
    with torch.inference_mode(False):  # An inference tensor could not be trained or updated later.
        refitted_model = _copy_model(model)
        model_head, features, rows = _run_model(refitted_model, loader, _get_head_name(model, head))
        class_values = find_classes(model, model_head.layer.out_features, rows.y, classes)
        order = order_classes(class_values, pos_label, budget).tolist()
        labels = _encode_rows(rows, [class_values[index] for index in order], features)
        fit = fit_head(
            model_head.layer,
            features,
            labels,
            budget,
            seed=seed,
            logit_indices=order,
            dtype=model_head.dtype,
        )
        fit.copy_into(model_head.layer)
    selection = fit.selection
    result = RefitResult(
        model=refitted_model,
        met=selection.met,
        frontier=selection.frontier,
        head=model_head.name,
        original=_summarize_candidate(selection.unconstrained, labels),
        refitted=_summarize_candidate(selection.selected, labels),
        notes=selection.notes + refit_notes.list_large_cost_notes(selection.frontier),
    )
    if result.notes or result.met is False:
        warnings.warn(f"refit_head:\n{result!r}", stacklevel=2)
    return result


def _copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy of `model`, which does not run the layers of the original."""
    copied_model = copy.deepcopy(model)
    for original, copied in zip(model.modules(), copied_model.modules(), strict=True):
        if "forward" in vars(original) and copied.forward is original.forward:
            raise ValueError(
                f"The attribute forward of a {type(original).__name__} in model is a function "
                "that cannot be copied, as torch.compile(model.forward) is. Pass the model "
                "without that replacement."
            )
    return copied_model


def _get_head_name(model: nn.Module, head: str | nn.Linear | None) -> str | None:
    """Return `head` as a name, which also identifies the layer in a copy of `model`."""
    if head is None or isinstance(head, str):
        return head
    for name, module in model.named_modules():
        if module is head:
            return name
    raise ValueError(f"head must be a layer of model or its name, not {head!r}.")


def _run_model(
    model: nn.Module, loader: Iterable[Any], head_name: str | None
) -> tuple[Head, Tensor, LoaderLabels]:
    """Return the head, and the features and the labels of the rows whose class is known."""
    rows = LoaderLabels()
    head = None
    batches = []
    with use_evaluation_mode(model):
        for inputs, row_count in rows.read_batches(loader):
            head = head or find_head(model, inputs, row_count, head_name)
            batches.append(extract_features(model, head, inputs, row_count))
    assert head is not None
    features = torch.cat(batches)
    # The folds depend on the order of the rows, so undo any shuffling by sorting on a logit.
    sort_keys = features.double() @ head.layer.weight[-1].detach().cpu().double()
    order = [i for i in sort_keys.argsort(stable=True).tolist() if not is_missing(rows.y[i])]
    if not order:
        raise ValueError("y is missing in every row of loader.")
    return head, features[order], rows.select_rows(order)


def _encode_rows(rows: LoaderLabels, classes: list[Any], features: Tensor) -> LabelTensors:
    """Return the engine's labels, whose class indices refer to `classes`."""
    codes = look_up_codes(rows.y, {value: index for index, value in enumerate(classes)})
    absent = [repr(classes[k]) for k in np.setdiff1d(np.arange(len(classes)), codes)]
    if absent:
        raise ValueError(
            f"loader has no row of the classes {console.format_truncated_list(absent)}, but a "
            f"refit needs rows of all {len(classes)} classes of model."
        )
    target = EncodedColumn("y", list(map(format_label, classes)), codes)
    return encode_labels(target, rows.groups, rows.person, features.numpy())


def _summarize_candidate(candidate: Candidate, labels: LabelTensors) -> HeadMetrics:
    """Return the main metrics of `candidate`."""
    is_correct = tadet.decide(candidate.out_of_fold_score) == labels.y
    return HeadMetrics(
        equalized_odds=candidate.metrics.equalized_odds,
        balanced_accuracy=candidate.metrics.balanced_accuracy,
        worst_group_accuracy=candidate.metrics.worst_group_accuracy,
        accuracy=float(is_correct.double().mean()),
    )
