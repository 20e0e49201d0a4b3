"""`tadet.make_loss`: the loss of a mitigation method, for any network and any training loop.

The formulas are those of the methods' own classes. This module converts a foreign network's
outputs for them, and handles what `train.fit` never meets: unknown groups, unbalanced batches,
evaluation mode and several processes.
"""

import math
import reprlib
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

import tadet

from .catalogue import METHODS
from .methods.base import get_required_outputs

UNKNOWN_GROUP = -1
USE_EQUAL_CELL = "Use 'reweight' with balance='equal-cell', which has the same expected loss."
USE_COMMAND = "Run it with `tadet train`."
UNSUPPORTED_METHODS = {
    "tadet": "needs a transformer's queries. Use tadet.TadetLoss.",
    "resample": f"is a sampler, not a loss. {USE_EQUAL_CELL}",
    "beutel": "needs each row's index in the training set. Use 'dann' or 'laftr'.",
    "zhang": "edits the network's gradients in its own backward pass. Use 'odds' or 'laftr'.",
    "jtt": f"needs a first model's errors on the training set. {USE_COMMAND}",
    "repair": f"removes rows from the training set. {USE_COMMAND}",
    "dbvae": f"reconstructs and resamples the images. {USE_COMMAND}",
    "adversarial-mask": f"adds a network that masks the images. {USE_COMMAND}",
    "dfr": "refits the last layer of a trained network. Use tadet.refit_head.",
    "reductions": "refits the last layer of a trained network. Use tadet.refit_head.",
}
UNSUPPORTED_HYPERPARAMETERS = {
    "select": "Your training loop selects the epoch.",
    "layer": "Pass that layer's output as `features`.",
    "adversary_input": "The adversary's input is `features`. For queries, use tadet.TadetLoss.",
}
# Their only term is the task loss, which needs the group, so rows of unknown group are excluded.
GROUP_WEIGHTED_METHODS = (
    tadet.Reweight,
    tadet.GroupDRO,
    tadet.DomainIndependent,
    tadet.DomainDiscriminative,
)
# After this many training batches, parameters that are still unchanged are in no optimizer.
OPTIMIZER_CHECK_BATCH_COUNT = 100


def make_loss(
    method: str,
    y_train: Any,
    a_train: Any,
    *,
    feature_size: int | None = None,
    **hyperparameters: Any,
) -> MethodLoss:
    """Return the loss of a mitigation method, as a module that replaces the cross-entropy.

    Args:
        method: The name of a method that needs only logits or features, such as "odds".
        y_train: The class of every training row, as integers from 0.
        a_train: The group of every training row, as integers from 0, or −1 if it is unknown.
        feature_size: The width of `features`, for a method that has an adversary on them.
        **hyperparameters: Values that replace the method's defaults, such as `beta=10.0`.

    Returns:
        A module that is called as `criterion(logits, y, a, features=None)`. It assumes that the
        batches are drawn uniformly from the training rows.

    Raises:
        ValueError: If the method needs more than logits and features, or an argument is invalid.
    """
    method_class = _find_method(method)
    _check_hyperparameters(method, method_class, hyperparameters)
    y = _convert_training_labels("y_train", y_train, minimum=0)
    a = _convert_training_labels("a_train", a_train, minimum=UNKNOWN_GROUP)
    if len(y) != len(a):
        raise ValueError(f"y_train has {len(y):,} rows, but a_train has {len(a):,}.")
    is_known = a != UNKNOWN_GROUP
    class_count = _count_categories("y_train", y)
    group_count = _count_categories("a_train", a[is_known])
    for class_index in set(range(class_count)) - set(y[is_known].tolist()):
        raise ValueError(f"a_train is -1 in every row of class {class_index}. Label some of them.")

    uses_features = "features" in get_required_outputs(method_class, {})
    if feature_size is None and uses_features and method_class.build is not tadet.Method.build:
        raise ValueError(f"{method!r} needs feature_size, the width of the network's features.")
    if feature_size is not None and not (isinstance(feature_size, int) and feature_size > 0):
        raise ValueError(f"feature_size must be a positive integer, not {feature_size!r}.")

    # A method reads only these sizes from its model, so one with no layers stands for the network.
    head_options = method_class.get_head_options(class_count, group_count)
    model = tadet.Model(feature_size or 0, image_size=0, **head_options)
    if method_class is tadet.GroupDRO:
        method_class = ShuffledGroupDRO
    core_method = method_class(model, y[is_known], a[is_known], **hyperparameters)
    if not isinstance(core_method, GROUP_WEIGHTED_METHODS):
        weights = _compute_weights_with_unknown_group(core_method, y.bincount())
        core_method.weights = nn.Buffer(weights)
    return MethodLoss(
        method,
        core_method,
        uses_features=uses_features,
        feature_size=feature_size,
        has_unknown_groups=not is_known.all(),
    )


class MethodLoss(nn.Module):
    """The module that `make_loss` returns. Its parameters are those of the method's adversary.

    Attributes:
        terms: The last batch's loss by term, such as "task" and "odds", detached for logging.
        logit_count: The number of outputs that the network's last layer should have. With two
            classes, a method that has no head for each group also takes one logit.
    """

    def __init__(
        self,
        name: str,
        method: tadet.Method,
        *,
        uses_features: bool,
        feature_size: int | None,
        has_unknown_groups: bool,
    ) -> None:
        super().__init__()
        self.name = name
        self.method = method
        self.uses_features = uses_features
        self.feature_size = feature_size
        self.has_unknown_groups = has_unknown_groups
        self.logit_count = method.classes * (1 if method.scoring == "plain" else method.groups)
        self.terms: dict[str, Tensor] = {}
        self._was_batch_too_small = False
        self._batch_count = 0
        self._initial_parameters = [parameter.detach().clone() for parameter in self.parameters()]

    def build_param_group(self, lr: float) -> dict[str, Any]:
        """Return an optimizer's parameter group for the adversary, which is empty without one.

        Args:
            lr: The network's learning rate. The group's is `adversary_speed` times as large.
        """
        self._initial_parameters = []
        return dict(params=list(self.parameters()), lr=lr * self.method.speed, weight_decay=0.0)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return each class's probability (B, classes), combining any heads of the groups.

        Args:
            logits: The network's output, as for `forward`.
        """
        return tadet.probabilities(self._build_outputs(logits, features=None).score)

    def forward(
        self,
        logits: Tensor,
        y: Tensor,
        a: Tensor,
        features: Tensor | None = None,
        *,
        progress: float | None = None,
    ) -> Tensor:
        """Return the batch's loss, including the task's, as a float32 scalar.

        In evaluation mode, or under `torch.no_grad`, the call changes no state.

        Args:
            logits: (B, logit_count), or with two classes also (B,) or (B, 1).
            y: Classes (B,), from 0.
            a: Groups (B,), from 0, or −1 where the group is unknown.
            features: The last layer's input (B, feature_size), for a method that uses it.
            progress: The completed fraction of training, from 0 to 1, for reversal="ramp".

        Raises:
            ValueError: For a wrong shape or label, or if training could have no effect. On a GPU,
                a wrong label fails a device assertion.
        """
        is_training = self.training and torch.is_grad_enabled()
        self.method.train(is_training)
        if self.uses_features and features is None:
            raise ValueError(f"{self.name!r} needs `features`, the input of the last layer.")
        outputs = self._build_outputs(logits, features if self.uses_features else None)
        may_be_unknown = self.has_unknown_groups or not is_training
        y = _convert_batch_labels("y", y, logits, range(self.method.classes))
        groups = range(UNKNOWN_GROUP if may_be_unknown else 0, self.method.groups)
        a = _convert_batch_labels("a", a, logits, groups)
        if is_training:
            self._check_progress(progress)
            self._check_trainable(outputs)

        batch = tadet.Batch(y, a, progress=1.0 if progress is None else progress)
        device_type = "cpu" if logits.is_meta else logits.device.type  # Meta has no autocast.
        with torch.autocast(device_type, enabled=False):  # Means in bf16 would lose the gaps.
            if may_be_unknown:  # Only this path makes the host wait for a GPU.
                loss = self._compute_loss_with_unknown_groups(outputs, batch)
            else:
                loss = self._call_method(outputs, batch)
        if is_training and isinstance(self.method, ShuffledGroupDRO):
            self.method.average_across_processes()
        self.terms = {name: term.detach() for name, term in loss.terms.items()}
        return loss.total()

    def _build_outputs(self, logits: Tensor, features: Tensor | None) -> tadet.Outputs:
        """Validate a network's outputs, and convert them to the core's layout and precision."""
        method = self.method
        dtype = method.weights.dtype
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"The loss module was cast to {dtype}, which rounds its state. Call its float() "
                "after casting the network, or use autocast."
            )
        if not isinstance(logits, Tensor) or not logits.is_floating_point():
            received = getattr(logits, "dtype", type(logits).__name__)
            raise ValueError(f"logits must be a floating-point tensor, not {received}.")
        self._check_logit_shape(logits)
        logits = logits.to(dtype).reshape(len(logits), -1)
        if method.classes == 2 and logits.shape[1] > 1 and method.scoring != "cells":
            # A softmax over two logits is the sigmoid of their difference, which the core takes.
            logits = logits[:, 1::2] - logits[:, 0::2]
        if features is None:
            features = logits.new_empty(len(logits), 0)
        else:
            tadet.check_shape("features", features, (len(logits), self.feature_size))
        return tadet.Outputs(
            logits, features.to(dtype), classes=method.classes, scoring=method.scoring
        )

    def _check_logit_shape(self, logits: Tensor) -> None:
        """Raise ValueError unless `logits` has a row, and the width that the method trains."""
        row_shapes: list[tuple[int, ...]] = [(self.logit_count,)]
        if self.logit_count == 2:
            row_shapes += [(1,), ()]
        if logits.ndim and len(logits) and logits.shape[1:] in row_shapes:
            return
        expected = "(B, 2), (B, 1) or (B,)" if self.logit_count == 2 else f"(B, {self.logit_count})"
        reason = f"y_train has {self.method.classes} classes"
        if self.method.scoring != "plain":
            reason = (
                f"{self.name!r} trains one logit for each class in each group, from which "
                "compute_probabilities(logits) predicts"
            )
        raise ValueError(
            f"logits must have the shape {expected} with B > 0, but has {tuple(logits.shape)}: "
            f"{reason}."
        )

    def _check_progress(self, progress: float | None) -> None:
        """Raise ValueError unless `progress` is a fraction, or is None and not needed."""
        if progress is None and getattr(self.method.settings, "reversal", None) == "ramp":
            raise ValueError(
                f"{self.name!r} raises alpha during training, so pass progress=step / total_steps "
                "with each batch, or pass reversal='constant' to make_loss."
            )
        if progress is not None and not 0 <= progress <= 1:
            raise ValueError(f"progress must be a fraction from 0 to 1, not {progress}.")

    def _check_trainable(self, outputs: tadet.Outputs) -> None:
        """Raise ValueError in the cases where the method would silently have no effect."""
        if self.uses_features and not outputs.features.requires_grad:
            raise ValueError(
                f"features.requires_grad is False, so {self.name!r} cannot train the network. "
                "Unfreeze the layers that compute the features, or use a method on logits."
            )
        batch_size = len(outputs.logits)
        is_too_small = batch_size < self.method.min_batch
        if is_too_small and self._was_batch_too_small:  # An epoch's last batch may be small.
            raise ValueError(
                f"{self.name!r} compares groups within a batch, so it needs a batch size of at "
                f"least {self.method.min_batch} on each device, not {batch_size}. Gradient "
                "accumulation does not enlarge the batch."
            )
        self._was_batch_too_small = is_too_small
        if self._initial_parameters and not torch.compiler.is_compiling():
            self._check_parameters_updated()

    def _check_parameters_updated(self) -> None:
        """Count a batch, and at a fixed count raise ValueError if the adversary is unchanged."""
        self._batch_count += 1
        if self._batch_count <= OPTIMIZER_CHECK_BATCH_COUNT:
            return
        pairs = zip(self.parameters(), self._initial_parameters, strict=True)
        if all(torch.equal(current, initial.to(current)) for current, initial in pairs):
            raise ValueError(
                f"The parameters of {self.name!r} are unchanged after "
                f"{OPTIMIZER_CHECK_BATCH_COUNT} batches. Add them to the optimizer: "
                "optimizer.add_param_group(criterion.build_param_group(lr))."
            )
        self._initial_parameters = []

    def _call_method(self, outputs: tadet.Outputs, batch: tadet.Batch) -> tadet.Loss:
        """Return the method's loss on rows whose groups are all known."""
        # GroupHead looks up whether each row's group is known. Row 0's is, like all of these.
        return self.method(outputs, batch._replace(rows=torch.zeros_like(batch.y)))

    def _compute_loss_with_unknown_groups(
        self, outputs: tadet.Outputs, batch: tadet.Batch
    ) -> tadet.Loss:
        """Return the loss in which only an ungrouped task term counts rows of unknown group."""
        rows = (batch.a != UNKNOWN_GROUP).nonzero()[:, 0]
        is_group_weighted = isinstance(self.method, GROUP_WEIGHTED_METHODS)
        if len(rows) >= (1 if is_group_weighted else 2):
            known_outputs = replace(
                outputs, logits=outputs.logits[rows], features=outputs.features[rows]
            )
            known_batch = batch._replace(y=batch.y[rows], a=batch.a[rows])
            terms = self._call_method(known_outputs, known_batch).terms
        else:
            # DistributedDataParallel waits for a gradient of every parameter, so give each one 0.
            tensors = [outputs.logits, outputs.features, *self.parameters()]
            zero = torch.stack([(0 * tensor).sum() for tensor in tensors]).sum()
            terms = {"task" if is_group_weighted else "skipped": zero}
        if not is_group_weighted:
            terms |= self.method.loss(outputs, batch).terms
        return tadet.Loss(terms)


class ShuffledGroupDRO(tadet.GroupDRO):
    """GroupDRO for batches that may lack a cell, in any mode and in several processes.

    An absent cell has a loss of 0, which would lower the weights of exactly the rare cells. So each
    cell's loss is divided by the fraction of the batches so far that contained the cell. This
    inverse-probability weighting changes nothing if every batch contains every cell.
    """

    defaults = {"balance": "none"}

    def build(self, model: tadet.Model) -> None:
        super().build(model)
        # Both include one imaginary batch with every cell, so that their ratio is defined.
        self.batch_count = nn.Buffer(torch.ones(()))
        self.presence_counts = nn.Buffer(torch.ones_like(self.counts))

    def example_losses(self, out: tadet.Outputs, batch: tadet.Batch) -> Tensor:
        inverse_probabilities = self.batch_count / self.presence_counts
        return inverse_probabilities[batch.y, batch.a] * super().example_losses(out, batch)

    def forward(self, out: tadet.Outputs, batch: tadet.Batch) -> tadet.Loss:
        previous_q = self.q.clone()
        loss = super().forward(out, batch)
        # A gradient scaler skips a step that overflows, and q must survive that step too.
        is_updated = self.q.isfinite().all() & self.training
        self.q.copy_(torch.where(is_updated, self.q, previous_q))
        if self.training:
            values = out.logits.detach()
            _, sizes = tadet.cell_means(values, batch.y, batch.a, self.classes, self.groups)
            self.batch_count.add_(1)
            self.presence_counts.add_(sizes > 0)
        return loss

    def average_across_processes(self) -> None:
        """Give every process the same state: that of one step on the mean of their cell losses."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        batch_counts = self.batch_count.expand_as(self.q)
        state = torch.stack([self.q.log(), self.presence_counts, batch_counts])
        distributed.all_reduce(state)
        log_q, presence_counts, batch_counts = state / distributed.get_world_size()
        self.q.copy_(log_q.flatten().softmax(dim=0).view_as(log_q))
        self.presence_counts.copy_(presence_counts)
        self.batch_count.copy_(batch_counts[0, 0])


def _find_method(name: str) -> type[tadet.Method]:
    """Return the class of the method `name`, or raise ValueError with what to use instead."""
    supported_names = [known for known in METHODS if known not in UNSUPPORTED_METHODS]
    if name in supported_names:
        return METHODS[name]
    if name in METHODS:
        raise ValueError(f"make_loss has no loss for {name!r}, which {UNSUPPORTED_METHODS[name]}")
    raise ValueError(f"method={name!r} must be one of {', '.join(supported_names)}.")


def _check_hyperparameters(
    name: str, method_class: type[tadet.Method], hyperparameters: dict[str, Any]
) -> None:
    """Raise ValueError for a hyperparameter that would be ignored, or whose value is invalid."""
    defaults = method_class.collect_defaults()
    valid_names = [key for key in defaults if key not in UNSUPPORTED_HYPERPARAMETERS]
    for key, value in hyperparameters.items():
        if key in UNSUPPORTED_HYPERPARAMETERS:
            raise ValueError(f"make_loss takes no {key}. {UNSUPPORTED_HYPERPARAMETERS[key]}")
        if key not in valid_names:
            raise ValueError(
                f"{name!r} has no hyperparameter {key}. It has {', '.join(valid_names)}."
            )
        rule = method_class.collect_rules()[key]
        if "choices" in rule:
            continue
        if not (isinstance(value, Real) and math.isfinite(value) and float(value) >= 0):
            raise ValueError(f"{key} must be a finite number of at least 0, not {value!r}.")
        if value == 0 and rule.get("positive"):
            raise ValueError(f"{key} must be above 0, not {value}.")
    if hyperparameters.get("balance") == "batches":
        remedy = "Omit it." if name == "groupdro" else "Use balance='equal-cell'."
        raise ValueError(f"balance='batches' needs a sampler, which a loss cannot set. {remedy}")


def _convert_training_labels(name: str, values: Any, minimum: int) -> Tensor:
    """Return `values` as int64 (n,), or raise ValueError unless all are integers ≥ `minimum`."""
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} must have the shape (n,) with n > 0, but has {array.shape}.")
    invalid_values = array
    if array.dtype.kind in "biuf":
        numbers = array.astype(np.float64)
        is_valid = np.isfinite(numbers) & (numbers == numbers.round()) & (numbers >= minimum)
        invalid_values = array[~is_valid]
    if len(invalid_values):
        unknown_note = ", or -1 for an unknown group" if minimum == UNKNOWN_GROUP else ""
        raise ValueError(
            f"{name} must contain integers from 0{unknown_note}, but contains "
            f"{invalid_values.tolist()[0]!r}. Encode it as the batches do."
        )
    return torch.from_numpy(array.astype(np.int64))


def _count_categories(name: str, labels: Tensor) -> int:
    """Return the number of distinct `labels`, which must be 0, 1, ... with none missing."""
    values = labels.unique().tolist()
    if len(values) < 2 or values != list(range(len(values))):
        raise ValueError(
            f"{name} must contain 0, 1 and each further integer up to its maximum, but its values "
            f"from 0 are {reprlib.repr(values)}. Convert labels of -1 and 1 with `{name} > 0`."
        )
    return len(values)


def _convert_batch_labels(name: str, labels: Tensor, logits: Tensor, valid: range) -> Tensor:
    """Return `labels`, (B,) or (B, 1), as int64 (B,) on the device of `logits`."""
    labels = torch.as_tensor(labels, device=logits.device)
    if labels.ndim == 2:
        labels = labels.squeeze(1)
    tadet.check_shape(name, labels, (len(logits),))
    indices = labels.long().clamp(valid[0], valid[-1])
    tadet.check_values(
        (labels == indices).all(),
        f"{name} must contain integers from {valid[0]} to {valid[-1]}, as {name}_train does.",
    )
    return indices


def _compute_weights_with_unknown_group(method: tadet.Method, class_counts: Tensor) -> Tensor:
    """Return each cell's weight in the task loss, and in column −1 that of an unknown group.

    Each class's unlabeled rows are assumed to have the groups of its labeled ones, in the same
    proportions. They get the class's mean weight, so that its total is what `balance` specifies.
    """
    group_proportions = method.counts / method.counts.sum(dim=1, keepdim=True)
    estimated_counts = class_counts[:, None] * group_proportions
    weights = tadet.cell_weights(estimated_counts, method.settings.balance)
    mean_weights = (weights * group_proportions).sum(dim=1, keepdim=True)
    return torch.cat([weights, mean_weights], dim=1)
