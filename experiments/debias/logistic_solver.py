"""Penalized logistic regression on a few features, which the engine solves about 70 times a fit.

At this size, automatic differentiation costs ten times the arithmetic, so the gradients are in
closed form. Scores have the shape (logits, n), in which a reduction over the logits is fast.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

import tadet

from ..linear_models import LinearHead
from ..torchless import Array

# Takes the scores, (logits, n). Returns a loss and its gradient with respect to them.
ScoreLoss = Callable[[Array], tuple[float, Array]]

TYPICAL_CURVATURE = 0.1  # Of the cross-entropy in a logit. It is at most 0.25.
LBFGS_OPTIONS = {"maxiter": 100, "ftol": 1e-7, "gtol": 1e-5}


def compute_probabilities(score: Array) -> Array:
    """Return the class probabilities, (classes, n), of `score`, (1 or classes, n)."""
    if len(score) > 1:
        return special.softmax(score, axis=0)
    positive = special.expit(score)
    return np.concatenate([1 - positive, positive])


class LogisticSolver:
    """Minimizes mean(sample_weights·cross-entropy) + l2_penalty·‖weight‖²/2 + an extra loss.

    The L2 penalty applies to the weights of the standardized features. Each call of `fit` starts
    from the previous solution.

    Args:
        x: Features, (n, features).
        y: Class indices, (n,).
        class_count: Number of classes. Two classes share one logit.
        l2_penalty: Coefficient of the ridge penalty, which is positive.
        sample_weights: Weight of each row, (n,).
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        class_count: int,
        l2_penalty: float,
        sample_weights: Tensor | None = None,
    ) -> None:
        features = x.double().numpy()
        row_count, feature_count = features.shape
        self.row_weights = np.full(row_count, 1 / row_count)
        if sample_weights is not None:
            self.row_weights *= sample_weights.numpy()
        self.mean = features.mean(axis=0)
        deviation = features.std(axis=0).clip(min=1e-6)
        standardized = (features - self.mean) / deviation

        # The features are nearly collinear. L-BFGS needs few steps in the basis in which an
        # approximation of the Hessian is the identity.
        covariance = (standardized.T * self.row_weights) @ standardized
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        curvatures = TYPICAL_CURVATURE * eigenvalues.clip(min=0) + l2_penalty
        basis = eigenvectors.T / np.sqrt(curvatures)[:, None]
        self.intercept_scale = TYPICAL_CURVATURE**-0.5
        self.design = np.vstack([basis @ standardized.T, np.full(row_count, self.intercept_scale)])
        self.l2_penalties = np.append(l2_penalty / curvatures, 0)
        self.unscaled_basis = basis / deviation

        logit_count = tadet.count_logits(class_count)
        one_hot = y.numpy() == np.arange(class_count)[:, None]
        self.weighted_targets = one_hot[-logit_count:] * self.row_weights
        self.parameters = np.zeros((logit_count, feature_count + 1))

    def compute_score(self) -> Array:
        """Return the scores of the training rows, (logits, n), under the last solution."""
        return self.parameters @ self.design

    def fit(self, extra_loss: ScoreLoss | None = None) -> LinearHead:
        """Return the solution, as a float32 head that takes the unstandardized features."""
        solution = optimize.minimize(
            self._compute_objective,
            self.parameters.ravel(),
            args=(extra_loss,),
            jac=True,
            method="L-BFGS-B",
            options=LBFGS_OPTIONS,
        )
        self.parameters = solution.x.reshape(self.parameters.shape)
        weight = self.parameters[:, :-1] @ self.unscaled_basis
        bias = self.parameters[:, -1] * self.intercept_scale - weight @ self.mean
        return LinearHead(torch.from_numpy(weight).float(), torch.from_numpy(bias).float())

    def _compute_objective(
        self, flat_parameters: Array, extra_loss: ScoreLoss | None
    ) -> tuple[float, Array]:
        """Return the objective and its gradient."""
        parameters = flat_parameters.reshape(self.parameters.shape)
        score = parameters @ self.design
        loss, score_gradient = self._compute_cross_entropy(score)
        if extra_loss:
            extra_value, extra_gradient = extra_loss(score)
            loss += extra_value
            score_gradient += extra_gradient
        l2_gradient = self.l2_penalties * parameters
        loss += np.vdot(l2_gradient, parameters) / 2
        return loss, (score_gradient @ self.design.T + l2_gradient).ravel()

    def _compute_cross_entropy(self, score: Array) -> tuple[float, Array]:
        """Return the weighted mean cross-entropy of `score`, and its gradient."""
        is_binary = len(score) == 1  # Class 0 then has a logit of zero.
        maximum = score[0].clip(min=0) if is_binary else score.max(axis=0)
        exponentials = np.exp(score - maximum)
        total = exponentials.sum(axis=0)
        if is_binary:
            total += np.exp(-maximum)
        loss = self.row_weights @ (maximum + np.log(total)) - np.vdot(self.weighted_targets, score)
        return loss, exponentials * (self.row_weights / total) - self.weighted_targets
