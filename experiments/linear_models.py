"""Linear classifiers on fixed features, which refit the last layer of a model in seconds."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tadet
from tadet import data

from .console import track_progress

FEATURE_BATCH_SIZE = 128


class LinearHead(NamedTuple):
    """The parameters of a linear layer."""

    weight: Tensor  # (logits, features)
    bias: Tensor  # (logits,)

    def score(self, x: Tensor) -> Tensor:
        """Return the logits of `x` (n, features): (n,) for one logit, otherwise (n, logits)."""
        return (x @ self.weight.T + self.bias).squeeze(1)

    def copy_into(self, layer: nn.Module) -> None:
        """Overwrite the parameters of the linear `layer` with these."""
        layer.load_state_dict({"weight": self.weight, "bias": self.bias})


def average_heads(heads: list[LinearHead]) -> LinearHead:
    """Return the head whose logits are the mean of those of `heads`."""
    weights = torch.stack([head.weight for head in heads])
    biases = torch.stack([head.bias for head in heads])
    return LinearHead(weights.mean(dim=0), biases.mean(dim=0))


def fit_logistic_regression(
    x: Tensor,
    y: Tensor,
    class_count: int,
    l2_penalty: float,
    *,
    sample_weights: Tensor | float = 1.0,
) -> LinearHead:
    """Minimize mean(sample_weights·cross-entropy) + l2_penalty·‖weight‖²/2.

    Args:
        x: Features (n, features). They are standardized for the fit and for the penalty.
        y: Class indices (n,).
        class_count: Number of classes.
        l2_penalty: Coefficient of the ridge penalty.
        sample_weights: Weight of each example (n,).

    Returns:
        A head that takes `x` itself as input, with the standardization folded in.
    """
    mean = x.mean(dim=0)
    deviation = x.std(dim=0).nan_to_num().clamp(min=1e-6)
    standardized = (x - mean) / deviation
    logit_count = tadet.count_logits(class_count)
    weight = x.new_zeros(logit_count, x.shape[1], requires_grad=True)
    bias = x.new_zeros(logit_count, requires_grad=True)

    def compute_loss() -> Tensor:
        logits = LinearHead(weight, bias).score(standardized)
        losses = sample_weights * tadet.cross_entropy(logits, y)
        return losses.mean() + l2_penalty * weight.square().sum() / 2

    minimize_lbfgs(compute_loss, [weight, bias], max_iter=100, history_size=10)
    unscaled_weight = weight.detach() / deviation
    return LinearHead(unscaled_weight, bias.detach() - unscaled_weight @ mean)


def minimize_lbfgs(
    compute_loss: Callable[[], Tensor], parameters: Iterable[Tensor], **options: Any
) -> None:
    """Update `parameters` in place to minimize `compute_loss()`. `options` go to `LBFGS`."""
    optimizer = torch.optim.LBFGS(list(parameters), line_search_fn="strong_wolfe", **options)

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(compute_gradients)


def extract_features(model: tadet.Model, split: data.Split, rows: Tensor | None = None) -> Tensor:
    """Return the penultimate features (n, features) of `split`, or of its `rows`, in eval mode."""
    model.to(split.y.device)
    batch_count = math.ceil(len(split if rows is None else rows) / FEATURE_BATCH_SIZE)
    batches = split.batches(FEATURE_BATCH_SIZE, rows)
    progress = track_progress(batches, "Extracting features", batch_count, "batch")
    return torch.cat([model.evaluate(x).features for x, _, _ in progress])


def require_plain_model(model: tadet.Model, method: str) -> None:
    """Raise ValueError unless `model` is a ViT or a CNN with plain scoring."""
    if not isinstance(model, tadet.ViT | tadet.CNN) or model.scoring != "plain":
        raise ValueError(
            f"--method {method} needs a ViT or a CNN with scoring='plain', but --init has "
            f"arch={model.arch!r} and scoring={model.scoring!r}."
        )
