"""Debiasing by a linear map: hard, soft and Double-Hard.

`vectors` has unit vectors as rows, a row set is a list of row indices, and the basis B is (k, d)
with orthonormal rows. w_B is the projection of w onto B.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...console import track_progress
from ...linear_models import minimize_lbfgs
from ...torchless import Array
from .metrics import compute_clustering_accuracy, normalize_rows

type RowSets = Sequence[Sequence[int]]
DOUBLE_HARD_COMPONENT_COUNT = 20


def compute_bias_subspace(defining_sets: Sequence[Array], k: int = 1) -> Array:
    """Return B: the top `k` principal components of the sets, each centered on its own mean.

    Each direction points from a set's first word to its last: for [female, male] pairs, to male.

    Raises:
        ValueError: If the sets span fewer than `k` directions.
    """
    centered = np.concatenate([vectors - vectors.mean(axis=0) for vectors in defining_sets])
    _, singular_values, directions = np.linalg.svd(centered.astype(float), full_matrices=False)
    rank = int((singular_values > 1e-6 * singular_values[0]).sum())
    if k > rank:
        raise ValueError(f"--k is {k}, but the defining sets span only {rank} directions.")
    differences = np.stack([vectors[-1] - vectors[0] for vectors in defining_sets])
    signs = np.where(directions[:k] @ differences.sum(axis=0) < 0, -1, 1)
    return (directions[:k] * signs[:, None]).astype(centered.dtype)


def remove_subspace(vectors: Array, basis: Array) -> Array:
    """Return w − w_B."""
    result = -(vectors @ basis.T) @ basis
    result += vectors  # In place, since the vectors can take gigabytes.
    return result


def equalize_set(vectors: Array, basis: Array) -> Array:
    """Return ν + √(1 − ‖ν‖²)·(w_B − μ_B)/‖w_B − μ_B‖, where ν = μ − μ_B."""
    mean = vectors.mean(axis=0)
    nu = remove_subspace(mean, basis)
    directions = normalize_rows((vectors - mean) @ basis.T @ basis)
    return nu + np.sqrt(max(0, 1 - nu @ nu)) * directions


def debias_hard(vectors: Array, basis: Array, is_neutral: Array, equality_sets: RowSets) -> Array:
    """Neutralize the rows in the mask `is_neutral`, then equalize each set (Bolukbasi 2016)."""
    result = normalize_rows(remove_subspace(vectors, basis))
    np.copyto(result, vectors, where=~is_neutral[:, None])
    for rows in equality_sets:
        result[rows] = equalize_set(result[rows], basis)
    return result


def compute_soft_loss(
    transform: Tensor, gram: Tensor, neutral: Tensor, basis: Tensor, weight: float
) -> Tensor:
    """Return ‖(TW)ᵀ(TW) − WᵀW‖² + λ‖(TN)ᵀ(TBᵀ)‖², from the (d, d) matrix `gram` = WWᵀ."""
    metric = transform.T @ transform
    distortion = (metric - torch.eye(len(transform))) @ gram
    return (distortion * distortion.T).sum() + weight * (neutral @ metric @ basis.T).square().sum()


def fit_soft_transform(vectors: Array, basis: Array, neutral_rows: Array, weight: float) -> Array:
    """Return the (d, d) T that minimizes `compute_soft_loss`, from the identity (Manzini 2019)."""
    gram = torch.tensor(vectors.T @ vectors, dtype=torch.float64)
    neutral = torch.tensor(vectors[neutral_rows], dtype=torch.float64)
    basis_tensor = torch.tensor(basis, dtype=torch.float64)
    transform = torch.eye(vectors.shape[1], dtype=torch.float64, requires_grad=True)
    minimize_lbfgs(
        lambda: compute_soft_loss(transform, gram, neutral, basis_tensor, weight),
        [transform],
        lr=0.5,  # At 1, the first step can reach a singular T, where the gradient vanishes.
        max_iter=2000,
        history_size=20,
    )
    return transform.detach().numpy().astype(vectors.dtype)


def debias_double_hard(
    vectors: Array, pairs: RowSets, biased_rows: Array
) -> tuple[Array, Array, list[float]]:
    """Remove one principal component, then the gender direction (Wang et al. 2020).

    Args:
        vectors: All word vectors.
        pairs: The definitional pairs, from which the direction is recomputed for each component.
        biased_rows: The most female words, then as many of the most male. The component is
            selected without which these cluster worst.

    Returns:
        The debiased vectors, the two removed directions, and each component's clustering accuracy.
    """
    centered = vectors - vectors.mean(axis=0, dtype=float).astype(vectors.dtype)
    components = np.linalg.eigh(centered.T @ centered).eigenvectors.T[::-1, None]
    bases = []
    accuracies = []
    for component in track_progress(components[:DOUBLE_HARD_COMPONENT_COUNT], "Clustering"):
        purified_pairs = [remove_subspace(centered[pair], component) for pair in pairs]
        basis = np.concatenate([component, compute_bias_subspace(purified_pairs)])
        points = remove_subspace(centered[biased_rows], basis)
        bases.append(basis)
        accuracies.append(compute_clustering_accuracy(points))
    best_basis = bases[np.argmin(accuracies)]
    return remove_subspace(centered, best_basis), best_basis, accuracies
