"""The auxiliary head that predicts the group."""

import math

import pytest
import torch

import tadet
from experiments.methods.group_head import GroupHead
from experiments.tables.dataset import Split


def test_group_loss_skips_unknown_groups():
    model = tadet.ViT(8, 4, 6, 1, 2, 4)
    y, a = torch.tensor([[0, 0, 1, 1], [0, 1, -1, -1]])
    method = GroupHead(model, y, a.clamp(min=0), group_weight=3.0)
    method.group_head[1].bias.data.zero_()
    method.prepare(model, Split([], y, a, None, y, 8))
    loss = method(model(torch.randn(4, 3, 8, 8)), tadet.Batch(y, a.clamp(min=0)))
    assert loss.terms["group"].item() == pytest.approx(3 * math.log(2) / 2)
