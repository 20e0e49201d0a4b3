"""Extract the 13,000 images of docs/results.md from a copy of CelebA, split by person.

  tadet subset celeba subset

CelebA's directory must also contain identity_CelebA.txt. The new directory is an input for --data,
and has its own identity file.
"""

from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..tools.celeba_subset import write_subset


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet subset`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("celeba", type=Path, help="CelebA, in any layout that --data accepts")
    parser.add_argument("directory", type=Path, help="new or empty output directory")
    parser.add_argument("--identity", type=Path, help="identity_CelebA.txt, if it is not in CELEBA")
    args = parser.parse_args(argv)

    def write_and_print() -> None:
        image_count = write_subset(args.celeba, args.directory, args.identity)
        print(f"Saved {image_count:,} images in {args.directory}")

    return console.run_command(write_and_print)
