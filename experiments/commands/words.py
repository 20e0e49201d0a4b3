"""Debias word vectors, and print their bias and word similarity before and after.

tadet words --vectors glove.txt --lists lists --method hard --out fair.txt
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..language.embeddings.evaluation import EmbeddingMetrics
from ..language.embeddings.pipeline import METHODS, EmbeddingConfig, debias_vector_file


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tadet words`."""
    parser = console.make_parser(__doc__)
    parser.add_argument("--vectors", type=Path, required=True, help="GloVe or word2vec text file")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        help="output file, in the format of --vectors; the plot is written to OUT.png",
    )
    parser.add_argument(
        "--method",
        choices=METHODS,
        default=EmbeddingConfig.method,
        help="debiasing method (default: %(default)s)",
    )
    help_text = "directory of the published word lists; required with the default --sets"
    parser.add_argument("--lists", type=Path, help=help_text)
    parser.add_argument(
        "--sets",
        default=EmbeddingConfig.sets,
        help="word sets for multiclass-hard, soft and MAC: gender, race, religion or a JSON file "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--similarity", type=Path, help="benchmark file with two words and a score on each line"
    )
    for flag, default, description in [
        ("--k", EmbeddingConfig.k, "dimension of the bias subspace of --sets"),
        ("--strength", EmbeddingConfig.strength, "weight of the bias term in soft debiasing"),
        ("--epochs", EmbeddingConfig.epochs, "pretraining epochs of gender-preserving"),
        ("--pool", EmbeddingConfig.pool, "number of leading words to search for the most biased"),
    ]:
        help_text = f"{description} (default: {default})"
        parser.add_argument(flag, type=type(default), default=default, help=help_text)
    return parser


def format_metrics(metrics: EmbeddingMetrics) -> dict[str, str]:
    """Return the text of each available metric, by its row label."""
    mac = None if metrics.mac_terms is None else metrics.mac_terms.mean()
    values = {
        "Direct bias, original direction": metrics.original_direct_bias,
        "Direct bias, recomputed direction": metrics.recomputed_direct_bias,
        "MAC (1 is no association)": mac,
        "Spread of a stereotype's cosines": metrics.spread,
    }
    for size, accuracy in metrics.clustering_accuracy.items():
        values[f"Clustering, {size} per side (0.5 is ideal)"] = accuracy
    values["Neighborhood correlation"] = metrics.neighborhood_correlation
    for (first, second), (effect_size, p_value) in metrics.weat.items():
        values[f"WEAT {first} / {second}: d"] = effect_size
        values[f"WEAT {first} / {second}: p"] = p_value
    values["Word similarity (Spearman)"] = metrics.word_similarity
    return {
        label: "undefined" if math.isnan(value) else f"{value:.3f}"
        for label, value in values.items()
        if value is not None
    }


def debias_and_print(args: argparse.Namespace) -> None:
    """Run the command, and print its results."""
    result = debias_vector_file(EmbeddingConfig(**vars(args)))
    before = format_metrics(result.before)
    after = format_metrics(result.after)
    rows = [[label, before[label], after[label]] for label in before]
    print(console.format_table([["", "Before", "After"], *rows]), end="\n\n")
    if result.before.mac_terms is not None:
        term_count = result.before.mac_terms.size
        print(f"MAC's change: paired t = {result.mac_t_statistic:.2f} over {term_count} terms.")
    missing_words = sorted(result.vocabulary.missing_words)
    examples = f": {console.format_truncated_list(missing_words)}" if missing_words else ""
    print(f"{len(missing_words)} listed words have no vector{examples}")
    print(f"Saved {len(result.vocabulary.words):,} vectors in {args.out}")
    print(f"Plot: {result.plot_path}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet words`, and return its exit status."""
    args = build_parser().parse_args(argv)
    return console.run_command(lambda: debias_and_print(args))
