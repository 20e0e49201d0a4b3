"""The paper's Figures 1, 4 and 8: each cell's mean query and key maps, and their distances."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import tadet

from .. import console
from ..tables.dataset import Split

BATCH_SIZE = 64


class CellMaps(NamedTuple):
    """The mean and the within-cell variance of Q or K over the patches of one split."""

    means: Tensor  # (y, a, heads, patches, channels)
    variances: Tensor  # (y, a, heads, patches, channels)

    def compute_distance(self) -> Tensor:
        """Return Eq. 4's L2 norm between the two groups' mean maps (y, heads, channels)."""
        return torch.linalg.vector_norm(self.means[:, 0] - self.means[:, 1], dim=2)

    def compute_spread(self) -> Tensor:
        """Return the RMS distance of a map from its cell's mean map (y, heads, channels)."""
        return self.variances.sum(dim=3).mean(dim=1).sqrt()

    def compute_relative_distance(self) -> Tensor:
        """Return the distance over the spread, which is invariant to the activations' scale."""
        return self.compute_distance() / self.compute_spread()


def compute_cell_maps(model: tadet.Model, split: Split) -> dict[str, CellMaps]:
    """Return the maps of the last layer of `model` on `split`, under "Query" and "Key".

    Raises:
        ValueError: `model` is not a ViT, or there are more than two classes or groups.
    """
    hint = "Pass --figure attributes cells."
    if not isinstance(model, tadet.ViT):
        raise ValueError(f"Only a plain ViT has query and key maps, not {model.arch}. {hint}")
    if model.classes != 2 or split.a.max() > 1:
        raise ValueError(f"--figure activations needs two classes and two groups. {hint}")
    model.to(split.y.device)
    sums = torch.zeros(())
    counts = torch.zeros(())
    batch_count = math.ceil(len(split) / BATCH_SIZE)
    for x, y, a in console.track_progress(split.batches(BATCH_SIZE), "Mapping", batch_count):
        outputs = model.evaluate(x)
        # In float64, since a collapsed variance is a small difference of two large numbers.
        activations = torch.stack([outputs.q, outputs.k], dim=1).cpu().double()
        patches = activations[..., :-1, :]  # (B, Q or K, heads, N, D), without the class token
        moments = torch.stack([patches, patches**2], dim=1)
        means, sizes = tadet.cell_means(moments, y.cpu(), a.cpu())
        sizes = sizes.view(2, 2, 1, 1, 1, 1, 1)
        sums = sums + means * sizes
        counts = counts + sizes
    mean, mean_square = (sums / counts).unbind(dim=2)  # Each (y, a, Q or K, heads, N, D)
    variance = (mean_square - mean**2).clamp(min=0)
    return {
        "Query": CellMaps(mean[:, :, 0], variance[:, :, 0]),
        "Key": CellMaps(mean[:, :, 1], variance[:, :, 1]),
    }
