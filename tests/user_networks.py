"""Small networks and loaders, in the forms that users pass to `audit_model` and `refit_head`."""

import torch
from populations import sample_population
from torch import nn

HIDDEN_SIZE = 8


def make_batches(row_count=600, seed=0, batch_size=200):
    """Return a list of `(x, y, a)` batches, in which the class is confounded with the group."""
    columns = [torch.tensor(values) for values in sample_population(row_count, seed)]
    return list(zip(*(column.split(batch_size) for column in columns), strict=True))


def concatenate_batches(batches):
    """Return each column of `batches` as one tensor."""
    return [torch.cat(column) for column in zip(*batches, strict=True)]


class Network(nn.Module):
    """A classifier of `make_batches` with a large EO. Its head is not its last registered layer."""

    def __init__(self, logit_count=2, bias=True):
        super().__init__()
        self.head = nn.Linear(HIDDEN_SIZE, logit_count, bias=bias)
        self.body = nn.Linear(4, HIDDEN_SIZE)
        self.dropout = nn.Dropout(0.5)
        self.auxiliary = nn.Linear(HIDDEN_SIZE, logit_count)
        with torch.no_grad():
            self.body.weight.copy_(torch.eye(HIDDEN_SIZE, 4))
            self.body.bias.copy_(torch.tensor([-2.0, 0, 0, 0, 1, 1, 1, 1]))
            self.head.weight.zero_()
            self.head.weight[-1, 0] = 2
            if bias:
                self.head.bias.zero_()

    def embed(self, x):
        return self.dropout(self.body(x))

    def forward(self, x):
        features = self.embed(x)
        logits = self.head(features)
        self.auxiliary(features)  # So the head is not the last layer to be called either.
        return logits


def make_variant(forward, **options):
    """Return a `Network` whose `forward` method is replaced."""
    return type("Variant", (Network,), {"forward": forward})(**options)
