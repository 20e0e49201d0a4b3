"""Two models that wrap a classifier.

model.pt stores each one's `arch`, the names of its constructor's parameters, and the names of its
submodules.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tadet import ARCHITECTURES, Model, Outputs, gather_rows


class UNet(nn.Module):
    """Maps images (B, 3, size, size) to masks (B, 1, size, size), initially near σ(3) = 0.95."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [nn.Conv2d(3, 8, 3, 1, 1), nn.Conv2d(8, 16, 3, 2, 1), nn.Conv2d(16, 32, 3, 2, 1)]
        )
        self.up = nn.ModuleList([nn.Conv2d(32 + 16, 16, 3, 1, 1), nn.Conv2d(16 + 8, 8, 3, 1, 1)])
        self.out = nn.Conv2d(8, 1, 1)
        nn.init.constant_(self.out.get_parameter("bias"), 3.0)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            x = layer(x).relu()
            skips.append(x)
        for layer, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            upsampled = F.interpolate(x, skip.shape[2:])
            x = layer(torch.cat([upsampled, skip], dim=1)).relu()
        return self.out(x).sigmoid()


class Masked(Model):
    """A classifier behind a learned mask, which also applies at inference (Wang et al. 2019).

    Args:
        inner: The classifier's `arch`.
        **shape: The classifier's arguments.
    """

    arch = "experiments.adversarial_mask"

    def __init__(self, inner: str, **shape: Any) -> None:
        super().__init__(0, inner=inner, **shape)
        self.mask = UNet()
        self.predictor = ARCHITECTURES[inner](**shape)
        self.feature_size = self.predictor.feature_size

    def forward(self, images: Tensor) -> Outputs:
        masked = self.mask(images) * images
        out: Outputs = self.predictor(masked)
        return replace(out, masked=masked)


class Mixture(Model):
    """A randomized classifier: each image is scored by one linear head, sampled uniformly.

    Args:
        inner: The `arch` of the model whose features the heads take as input.
        members: Number of heads.
        **shape: That model's arguments.
    """

    arch = "experiments.reductions"

    def __init__(self, inner: str, members: int, **shape: Any) -> None:
        body = ARCHITECTURES[inner](**shape)
        super().__init__(body.feature_size, inner=inner, members=members, **shape)
        self.body = body
        self.members = nn.Linear(body.feature_size, members)

    def forward(self, images: Tensor) -> Outputs:
        out: Outputs = self.body(images)
        member_indices = torch.randint(self.members.out_features, (images.shape[0],))
        score = gather_rows(self.members(out.features), member_indices.to(images.device))
        return Outputs(score[:, None], out.features, out.q, out.k, out.v)
