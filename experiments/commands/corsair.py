"""Corsair (Qian et al. 2021): remove a text classifier's label and keyword bias after training.

Trains a bag-of-words classifier, then subtracts from its logits a multiple of the mean document's
logits and a multiple of the context words' logits. Both weights are selected on the dev split.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..language.corsair import DEFAULT_SUMMARY_FRACTION, evaluate_corsair


def evaluate_and_print(args: argparse.Namespace) -> None:
    """Run the command, and print its results."""
    results = evaluate_corsair(args.data, args.c, args.stop_words, args.textrank)
    rows = [["Test split", "λ1", "λ2", "Macro-F1", "Accuracy", "Label bias", "Keyword bias"]]
    for name, metrics in results.items():
        weights = [f"{weight:.1f}" for weight in metrics.weights]
        scores = map(console.format_percent, (metrics.macro_f1, metrics.accuracy))
        biases = [f"{metrics.label_bias:.2f}", f"{metrics.keyword_bias:.2f}"]
        rows.append([name, *weights, *scores, *biases])
    print(console.format_table(rows))
    print("\nF1 and accuracy in percent. Lower bias is fairer. The weights were selected on dev.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet corsair`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="directory with the splits train, dev and test, as .jsonl, .csv, .tsv or .parquet",
    )
    parser.add_argument("--stop-words", type=Path, help="file of stop words (default: built in)")
    parser.add_argument(
        "--textrank",
        nargs="?",
        type=float,
        const=DEFAULT_SUMMARY_FRACTION,
        metavar="FRACTION",
        help="mask only this top fraction of the content words by TextRank (1/3 if omitted)",
    )
    help_text = "inverse strength of the logistic regression's L2 penalty (default: 0.1)"
    parser.add_argument("--c", type=float, default=0.1, help=help_text)
    args = parser.parse_args(argv)
    return console.run_command(lambda: evaluate_and_print(args))
