"""Two methods of a user's own. Each aligns the groups as L_q does, but nearer to the answer.

tadet train --pretrained --task Smiling --protected Male --method alignment.py:Logit
"""

import torch

import tadet


class Features(tadet.Method):
    """Within each class, the distance between the groups' mean features, once standardised."""

    defaults = {"beta": 1.0}
    reads = ("logits", "features")
    min_batch = 4

    def read(self, out):
        return out.features

    def forward(self, out, batch):
        x = tadet.standardise(self.read(out))  # (B, width)
        gaps = tadet.pair_gaps(x, batch.y, batch.a, self.classes, self.groups)
        distance = torch.linalg.vector_norm(gaps, dim=2).mean() / x.shape[1] ** 0.5
        return self.loss(out, batch, gap=self.settings.beta * distance)


class Logit(Features):
    """The same for the logit."""

    reads = ("logits",)

    def read(self, out):
        return out.logits
