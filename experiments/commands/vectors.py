"""Write the test vectors for ports, which docs/porting.md describes.

tadet vectors docs/vectors.json
"""

from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..tools.reference_vectors import write_reference_vectors


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet vectors`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("file", type=Path, help="output JSON file")
    args = parser.parse_args(argv)
    return console.run_command(lambda: write_reference_vectors(args.file))
