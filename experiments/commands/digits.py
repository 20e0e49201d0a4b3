"""Generate 3s and 8s. In the training split the 8s are red; in the other splits all are gray.

REPAIR's authors demonstrate their method on such data. The columns are Eight and Red. In the
validation and test splits, Red is random, so evaluate accuracy there and not EO.
"""

from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..tools.synthetic_digits import write_colored_digits


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet digits`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("directory", type=Path, help="new or empty output directory, for --data")
    args = parser.parse_args(argv)
    return console.run_command(lambda: print(f"Saved in {write_colored_digits(args.directory)}"))
