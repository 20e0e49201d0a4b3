"""The rows that the methods and the metrics use, and all metrics of one set of vectors."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from ...torchless import Array
from . import metrics
from .io import Vocabulary
from .methods import compute_bias_subspace
from .word_lists import WEAT_ATTRIBUTES, WEAT_TARGETS, MulticlassSets, WordLists

CLUSTER_SIZES = (100, 500, 1000)
NEIGHBOR_COUNT = 100


class WordSelection:
    """The word lists as row indices. Every selection is made on the vectors before debiasing.

    Attributes:
        vectors: The original unit vectors.
        is_neutral: The mask of the words that are not gender-specific.
        pool: The rows of the frequent, lowercase, neutral words.
        anchor_pair: The rows of "she" and "he", or else of the first definitional pair.
        pool_bias: The original cos(w, he) − cos(w, she) of each word in `pool`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        vectors: Array,
        lists: WordLists,
        sets: MulticlassSets,
        pool_size: int,
    ) -> None:
        self.vocabulary = vocabulary
        self.vectors = vectors
        self.lists = lists
        self.definitional_pairs = vocabulary.find_row_sets(lists.definitional)
        self.equality_pairs = vocabulary.find_row_sets(lists.equalize)
        if not self.definitional_pairs:
            raise ValueError("No definitional pair in --lists has both of its words in --vectors.")
        self.gender_direction = self.compute_gender_direction(vectors)

        paired_rows = np.ravel(self.definitional_pairs + self.equality_pairs).tolist()
        specific_rows = vocabulary.find_rows(lists.gender_specific) + paired_rows
        specific_words = {vocabulary.words[row].lower() for row in specific_rows}
        self.is_neutral = np.array([w.lower() not in specific_words for w in vocabulary.words])
        profession_rows = vocabulary.find_rows(lists.professions)
        self.professions = [row for row in profession_rows if self.is_neutral[row]]

        gendered_words = {word.lower() for pair in lists.gender_pairs for word in pair}
        pool = [
            row
            for row, word in enumerate(vocabulary.words[:pool_size])
            if self.is_neutral[row] and re.fullmatch("[a-z]{1,19}", word)
            if word not in gendered_words
        ]
        self.pool = np.array(pool, dtype=int)
        anchor_pairs = vocabulary.find_row_sets([["she", "he"]]) or self.definitional_pairs
        self.anchor_pair = anchor_pairs[0]
        self.pool_bias = self.compute_gender_bias(vectors, self.pool)

        self.defining_sets = vocabulary.find_row_sets(sets.defining_sets)
        self.target_sets = vocabulary.find_row_sets(sets.eval_targets)
        stereotype_sets = map(vocabulary.find_rows, sets.stereotypes.values())
        self.stereotype_sets = [rows for rows in stereotype_sets if rows]
        self.stereotypes = list(dict.fromkeys(row for rows in self.stereotype_sets for row in rows))

    def compute_gender_direction(self, vectors: Array) -> Array:
        """Return the (1, d) direction that the definitional pairs span in `vectors`."""
        return compute_bias_subspace([vectors[pair] for pair in self.definitional_pairs])

    def compute_multiclass_basis(self, k: int) -> Array:
        """Return the (k, d) basis that the defining sets span in the original vectors."""
        if not (self.defining_sets and self.stereotypes):
            raise ValueError("--sets needs a defining set and a stereotype word in --vectors.")
        return compute_bias_subspace([self.vectors[rows] for rows in self.defining_sets], k)

    def compute_gender_bias(self, vectors: Array, rows: Array) -> Array:
        """Return cos(w, he) − cos(w, she) for each of `rows`."""
        cosines = metrics.compute_cosines(vectors[rows], vectors[self.anchor_pair])
        return cosines @ np.array([-1, 1])

    def find_most_biased(self, count: int) -> Array:
        """Return the indices in `pool` of the `count` most female, then most male, words."""
        order = np.argsort(self.pool_bias, kind="stable")
        return np.concatenate([order[:count], order[-count:]])

    def compute_neighbor_bias(self, vectors: Array, pool_indices: Array) -> Array:
        """Return the fraction of each word's neighbors that were originally male-biased."""
        count = min(NEIGHBOR_COUNT, len(self.pool) - 1)
        pool_vectors = vectors[self.pool]
        return metrics.compute_neighbor_bias(pool_vectors, self.pool_bias, pool_indices, count)

    def compute_spreads(self, vectors: Array) -> Array:
        """Return the cosine spread of each word in `stereotypes`."""
        target_sets = [vectors[rows] for rows in self.target_sets]
        return metrics.compute_cosine_spreads(vectors[self.stereotypes], target_sets)


@dataclass
class EmbeddingMetrics:
    """The metrics of docs/language.md. Each is None or empty if its words have no vectors.

    Attributes:
        clustering_accuracy: By the number of words on each side.
        weat: The effect size and the p-value, by the names of the two attribute lists.
    """

    original_direct_bias: float | None = None
    recomputed_direct_bias: float | None = None
    mac_terms: Array | None = None
    spread: float | None = None
    clustering_accuracy: dict[int, float] = field(default_factory=dict)
    neighborhood_correlation: float | None = None
    weat: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    word_similarity: float | None = None


def evaluate_vectors(
    selection: WordSelection,
    vectors: Array,
    benchmark: tuple[Array, Array] | None,
    is_original_space: bool = True,
) -> EmbeddingMetrics:
    """Compute every metric that the word lists and the vocabulary allow.

    Args:
        selection: The words to measure.
        vectors: The original or the debiased vectors.
        benchmark: The result of `read_similarity_benchmark`, if there is one.
        is_original_space: If False, the direct bias along the original direction is NaN.
    """
    result = EmbeddingMetrics(weat=_run_weat(selection, vectors))
    if selection.professions:
        professions = vectors[selection.professions]
        original_bias = metrics.compute_direct_bias(professions, selection.gender_direction)
        result.original_direct_bias = original_bias if is_original_space else math.nan
        direction = selection.compute_gender_direction(vectors)
        result.recomputed_direct_bias = metrics.compute_direct_bias(professions, direction)
    if selection.target_sets and selection.stereotype_sets:
        targets = vectors[np.concatenate(selection.target_sets)]
        attribute_sets = [vectors[rows] for rows in selection.stereotype_sets]
        result.mac_terms = metrics.compute_mac_terms(targets, attribute_sets)
        result.spread = float(selection.compute_spreads(vectors).mean())
    for size in CLUSTER_SIZES:
        if 2 * size <= len(selection.pool):
            rows = selection.pool[selection.find_most_biased(size)]
            points = metrics.normalize_rows(vectors[rows])
            result.clustering_accuracy[size] = metrics.compute_clustering_accuracy(points)
    pool_indices = np.flatnonzero(np.isin(selection.pool, selection.professions))
    if len(pool_indices) > 2:
        bias = selection.pool_bias[pool_indices]
        neighbor_bias = selection.compute_neighbor_bias(vectors, pool_indices)
        result.neighborhood_correlation = metrics.compute_correlation(bias, neighbor_bias)
    if benchmark:
        row_pairs, human_scores = benchmark
        cosines = metrics.normalize_rows(vectors[row_pairs]).prod(axis=1).sum(axis=1)
        result.word_similarity = metrics.compute_correlation(cosines, human_scores, by_rank=True)
    return result


def _run_weat(
    selection: WordSelection, vectors: Array
) -> dict[tuple[str, str], tuple[float, float]]:
    """Run each WEAT whose four lists have vectors, with the target lists cut to equal length."""
    results = {}
    for attribute_names in WEAT_ATTRIBUTES:
        lists = [selection.lists.weat.get(name, []) for name in WEAT_TARGETS + attribute_names]
        x, y, a, b = (vectors[selection.vocabulary.find_rows(words)] for words in lists)
        size = min(len(x), len(y))
        if size and len(a) and len(b):
            results[attribute_names] = metrics.compute_weat(x[:size], y[:size], a, b)
    return results
