"""`tadet words` from files to files: read the vectors, debias, write, plot and evaluate them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import output_files
from ...console import log
from ...output_files import Output, PlotKind
from ...plots.embeddings import plot_word_changes
from ...plots.rendering import render_figure
from ...torchless import Array
from . import io, methods, word_lists
from .autoencoder import debias_with_autoencoder
from .evaluation import EmbeddingMetrics, WordSelection, evaluate_vectors
from .metrics import compute_paired_t, normalize_rows

PLOTTED_WORD_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig:
    """The flags of `tadet words`, whose --help describes each."""

    vectors: Path
    out: Path
    method: str = "hard"
    lists: Path | None = None
    sets: str = "gender"
    similarity: Path | None = None
    k: int = 1
    strength: float = 0.2
    epochs: int = 315
    pool: int = 50_000

    def __post_init__(self) -> None:
        for name in ("k", "strength", "epochs", "pool"):
            value = getattr(self, name)
            if not 0 < value < math.inf:
                raise ValueError(f"--{name} must be finite and greater than 0, but is {value}.")
        if not self.lists and self.sets == "gender":
            raise ValueError("Pass --lists, a directory of the word lists in docs/language.md.")


class EmbeddingResult(NamedTuple):
    """The result of `debias_vector_file`. `mac_t_statistic` is None if MAC is."""

    before: EmbeddingMetrics
    after: EmbeddingMetrics
    mac_t_statistic: float | None
    vocabulary: io.Vocabulary
    plot_path: Path


def _apply_hard(selection: WordSelection, config: EmbeddingConfig) -> Array:
    """Neutralize every word that is not gender-specific."""
    return methods.debias_hard(
        selection.vectors,
        selection.gender_direction,
        selection.is_neutral,
        selection.equality_pairs,
    )


def _apply_multiclass_hard(selection: WordSelection, config: EmbeddingConfig) -> Array:
    """Neutralize only the stereotype words."""
    basis = selection.compute_multiclass_basis(config.k)
    is_stereotype = np.isin(np.arange(len(selection.vectors)), selection.stereotypes)
    return methods.debias_hard(selection.vectors, basis, is_stereotype, selection.defining_sets)


def _apply_soft(selection: WordSelection, config: EmbeddingConfig) -> Array:
    """Apply the linear map that reduces the stereotype words' projections."""
    basis = selection.compute_multiclass_basis(config.k)
    rows = np.array(selection.stereotypes)
    # `strength` weights the means of the two loss terms, so it suits a vocabulary of any size.
    weight = config.strength * len(selection.vectors) ** 2 / (len(rows) * config.k)
    transform = methods.fit_soft_transform(selection.vectors, basis, rows, weight)
    return normalize_rows(selection.vectors @ transform.T)


def _apply_double_hard(selection: WordSelection, config: EmbeddingConfig) -> Array:
    """Apply Double-Hard, and log the component that it removes."""
    pool_size = len(selection.pool)
    if pool_size < 4:
        raise ValueError(f"double-hard needs 4 neutral lowercase words in --pool, not {pool_size}.")
    biased_rows = selection.pool[selection.find_most_biased(min(500, pool_size // 2))]
    vectors, _, accuracies = methods.debias_double_hard(
        selection.vectors, selection.definitional_pairs, biased_rows
    )
    accuracy_text = " ".join(f"{accuracy:.3f}" for accuracy in accuracies)
    log.info(f"Clustering accuracy without each principal component: {accuracy_text}")
    log.info(f"Removed component {np.argmin(accuracies) + 1}.")
    return vectors


def _apply_gender_preserving(selection: WordSelection, config: EmbeddingConfig) -> Array:
    """Train the autoencoder on the four word categories."""
    pairs = selection.vocabulary.find_row_sets(selection.lists.gender_pairs)
    category_rows = [
        [feminine for feminine, _ in pairs],
        [masculine for _, masculine in pairs],
        selection.vocabulary.find_rows(selection.lists.neutral),
        selection.vocabulary.find_rows(selection.lists.stereotyped),
    ]
    return debias_with_autoencoder(selection.vectors, category_rows, config.epochs)


class EmbeddingMethod(NamedTuple):
    """One value of --method.

    Attributes:
        apply: Returns the debiased vectors.
        required_list: The field of `WordLists` that says which words keep their gender.
        is_multiclass: Whether it debiases the stereotype words of --sets.
        preserves_space: Whether the original gender direction is meaningful in its output.
    """

    apply: Callable[[WordSelection, EmbeddingConfig], Array]
    required_list: str | None = None
    is_multiclass: bool = False
    preserves_space: bool = True


METHODS = {
    "hard": EmbeddingMethod(_apply_hard, "gender_specific"),
    "multiclass-hard": EmbeddingMethod(_apply_multiclass_hard, is_multiclass=True),
    "soft": EmbeddingMethod(_apply_soft, is_multiclass=True, preserves_space=False),
    "double-hard": EmbeddingMethod(_apply_double_hard, "definitional"),
    "gender-preserving": EmbeddingMethod(
        _apply_gender_preserving, "gender_pairs", preserves_space=False
    ),
}


def debias_vector_file(config: EmbeddingConfig) -> EmbeddingResult:
    """Write the debiased vectors and their plot, and return the metrics before and after.

    Raises:
        ValueError: If an input is invalid, or an output would overwrite an unrelated file.
    """
    method = METHODS[config.method]
    lists = word_lists.read_word_lists(config.lists, method.required_list)
    sets = word_lists.read_multiclass_sets(config.sets, config.lists)
    plot_path = Path(f"{config.out}.png")
    outputs = [
        Output("--out", config.out, output_files.WORD_VECTORS),
        Output("--out", plot_path, output_files.WORD_PLOT),
    ]
    list_paths = word_lists.find_list_files(config.lists) if config.lists else []
    inputs = [config.vectors, config.similarity, Path(config.sets), *list_paths]
    output_files.check_outputs(outputs, inputs)

    vocabulary, vectors = io.read_vectors(config.vectors)
    vectors = normalize_rows(vectors)
    selection = WordSelection(vocabulary, vectors, lists, sets, config.pool)
    benchmark = None
    if config.similarity:
        benchmark = io.read_similarity_benchmark(config.similarity, vocabulary)
    debiased = method.apply(selection, config)

    # Even an empty plot is written, since a later run recognizes the vectors by it.
    rows, panels = _compute_plot_panels(selection, debiased, method.is_multiclass)
    title = f"The most biased words, before and after {config.method} debiasing"
    figure = plot_word_changes(title, [vocabulary.words[row] for row in rows], panels)
    with output_files.stage_output(config.out) as staged_path:
        io.write_vectors(staged_path, vocabulary, debiased)
        output_files.write_output(plot_path, render_figure(figure, PlotKind.WORDS))

    before = evaluate_vectors(selection, vectors, benchmark)
    after = evaluate_vectors(selection, debiased, benchmark, method.preserves_space)
    t_statistic = None
    if before.mac_terms is not None and after.mac_terms is not None:
        t_statistic = compute_paired_t(before.mac_terms, after.mac_terms)
    return EmbeddingResult(before, after, t_statistic, vocabulary, plot_path)


def _compute_plot_panels(
    selection: WordSelection, debiased: Array, is_multiclass: bool
) -> tuple[Array, dict[str, list[Array]]]:
    """Return the most biased words' rows, and their (before, after) values by axis label."""
    versions = selection.vectors, debiased
    if is_multiclass and selection.target_sets:
        spreads = [selection.compute_spreads(vectors) for vectors in versions]
        order = np.argsort(-spreads[0])[:PLOTTED_WORD_COUNT]
        panels = {"Range of cosines with the groups' words": [values[order] for values in spreads]}
        return np.array(selection.stereotypes)[order], panels
    if len(selection.pool) < PLOTTED_WORD_COUNT:
        return np.array([]), {}
    pool_indices = selection.find_most_biased(PLOTTED_WORD_COUNT // 2)
    rows = selection.pool[pool_indices]
    female, male = (selection.vocabulary.words[row] for row in selection.anchor_pair)
    biases = [selection.compute_gender_bias(vectors, rows) for vectors in versions]
    fractions = [selection.compute_neighbor_bias(vectors, pool_indices) for vectors in versions]
    return rows, {
        f"cos(word, {male}) − cos(word, {female})": biases,
        f"Fraction of neighbors originally closer to '{male}'": fractions,
    }
