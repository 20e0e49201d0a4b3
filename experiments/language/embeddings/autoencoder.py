"""Gender-preserving debiasing (Kaneko and Bollegala 2019).

An autoencoder keeps feminine and masculine words classifiable, and makes neutral and stereotyped
words orthogonal to the gender direction v. The debiased vector is the encoding E(w).
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...console import track_progress
from ...torchless import Array

LOSS_WEIGHT = 1e-4  # Of L_f, L_m and L_g, relative to the reconstruction loss L_r.
# The targets of C_f and C_m for a feminine, a masculine, a neutral and a stereotyped word.
CLASSIFIER_TARGETS = torch.eye(4)[:, :2]
CLASSIFIER_EPOCHS = 15
DEBIASING_EPOCHS = 5


def compute_direction_loss(direction: Tensor, encoded: Tensor) -> Tensor:
    """Return L_g = Σ (v·E(w))²."""
    return (encoded @ direction).square().sum()


class Autoencoder(nn.Module):
    """The encoder E, the decoder, and the feminine and masculine classifiers C_f and C_m."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(dimension, dimension), nn.Tanh())
        self.decoder = nn.Sequential(nn.Linear(dimension, dimension), nn.Tanh())
        self.classifiers = nn.Linear(dimension, 2)

    @torch.no_grad()
    def compute_direction(self, feminine: Tensor, masculine: Tensor) -> Tensor:
        """Return v, the mean difference between the encodings of the pairs."""
        return (self.encoder(masculine) - self.encoder(feminine)).mean(dim=0)

    def compute_loss(
        self, words: Tensor, direction: Tensor, weight: float, dropout: float = 0
    ) -> Tensor:
        """Return L_r + weight·(L_f + L_m + L_g) for (steps, 4, d) `words`, one per category."""
        encoded = self.encoder(F.dropout(words, dropout))
        targets = CLASSIFIER_TARGETS.expand(len(words), -1, -1)
        gender_loss = 2 * F.binary_cross_entropy_with_logits(self.classifiers(encoded), targets)
        direction_loss = compute_direction_loss(direction, encoded[:, 2:]) / len(words)
        return F.mse_loss(self.decoder(encoded), words) + weight * (gender_loss + direction_loss)


def debias_with_autoencoder(
    vectors: Array, category_rows: Sequence[Sequence[int]], epochs: int, weight: float = LOSS_WEIGHT
) -> Array:
    """Return E(w) for every word, from the epoch with the lowest validation loss.

    Args:
        vectors: (words, d) unit vectors.
        category_rows: The rows of the feminine, masculine, neutral and stereotyped words. The
            first two lists are paired by position.
        epochs: The length of pretraining.
        weight: The coefficient of L_f, L_m and L_g.

    Raises:
        ValueError: If a category has fewer than two words.
    """
    sizes = [len(rows) for rows in category_rows]
    if min(sizes) < 2:
        raise ValueError(
            "--method gender-preserving needs vectors for at least 2 each of the gender pairs, "
            f"neutral words and stereotyped words, but the counts are {sizes[1:]}."
        )
    torch.manual_seed(0)
    words = torch.from_numpy(vectors).float()
    permutations = {size: torch.randperm(size) for size in sizes}  # One per size keeps the pairs.
    train_categories = []
    validation_categories = []
    for rows in category_rows:
        shuffled = words[list(rows)][permutations[len(rows)]]
        validation_size = min(20, max(1, len(rows) // 5))
        validation_categories.append(shuffled[:validation_size])
        train_categories.append(shuffled[validation_size:])
    validation_words = _sample_epoch(validation_categories)

    model = Autoencoder(words.shape[1])
    _pretrain(model, words, train_categories, epochs)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    feminine, masculine, _, _ = train_categories
    checkpoints = []
    direction = model.compute_direction(feminine, masculine)
    for _ in track_progress(range(DEBIASING_EPOCHS), "Debiasing", unit="epoch"):
        for batch in _sample_epoch(train_categories).split(1):
            _take_step(optimizer, model.compute_loss(batch, direction, weight, dropout=0.01))
        direction = model.compute_direction(feminine, masculine)
        validation_loss = model.compute_loss(validation_words, direction, weight).item()
        checkpoints.append((validation_loss, copy.deepcopy(model.encoder)))
    _, best_encoder = min(checkpoints, key=lambda checkpoint: checkpoint[0])
    with torch.no_grad():
        return best_encoder(words).numpy()


def _pretrain(model: Autoencoder, words: Tensor, categories: list[Tensor], epochs: int) -> None:
    """Train the autoencoder on all `words`, then the classifiers on its frozen encodings."""
    parameters = [*model.encoder.parameters(), *model.decoder.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=2e-4, fused=True)
    for _ in track_progress(range(epochs), "Pretraining the autoencoder", unit="epoch"):
        for rows in torch.randperm(len(words)).split(512):
            reconstruction = model.decoder(model.encoder(F.dropout(words[rows], 0.05)))
            _take_step(optimizer, F.mse_loss(reconstruction, words[rows]))
    optimizer = torch.optim.Adam(model.classifiers.parameters(), lr=2e-4, fused=True)
    for _ in track_progress(range(CLASSIFIER_EPOCHS), "Pretraining the classifiers", unit="epoch"):
        for encoded in model.encoder(_sample_epoch(categories)).detach():
            probabilities = model.classifiers(encoded).sigmoid()
            _take_step(optimizer, F.mse_loss(probabilities, CLASSIFIER_TARGETS))


def _sample_epoch(categories: list[Tensor]) -> Tensor:
    """Return a shuffled (steps, 4, d) epoch, in which the smaller categories are oversampled."""
    step_count = max(map(len, categories))
    columns = [words[torch.randperm(step_count) % len(words)] for words in categories]
    return torch.stack(columns, dim=1)


def _take_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one gradient step on `loss`."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
