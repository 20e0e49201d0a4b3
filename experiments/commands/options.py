"""The flags that several commands share, and the flags that methods and networks declare."""

import argparse
from collections.abc import Mapping
from typing import Any

from ..console import format_flag
from ..pretrained.finetuning import Pretrained

ArgumentContainer = argparse.ArgumentParser | argparse._ArgumentGroup
DATA_ARGUMENTS = ("--data", "--images", "--splits", "--person", "--where", "--missing-values")
MACHINE_ARGUMENTS = ("--out", "--cache", "--device")
SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "--task": dict(help="column to predict, such as COLUMN, dx=mel,bcc or age:40,60"),
    "--protected": dict(help="protected attribute, such as COLUMN or sex+age:60"),
    "--data": dict(
        action="append",
        help="a table, or a directory with a table or a subdirectory for each class; repeat it to "
        "add rows or to join columns (default: $CELEBA_DIR, ./celeba, synthetic faces)",
    ),
    "--images": dict(help="directory or zip of the images (default: the table's directory)"),
    "--splits": dict(
        help="file that assigns rows to splits (default: the table's split column, CelebA's "
        "partition file, or a generated split)"
    ),
    "--person": dict(
        dest="split_by",
        metavar="PERSON",
        help="person of each row, who is kept in one split: a column, a regular expression for the "
        "file name, or none (default: inferred)",
    ),
    "--missing-values": dict(
        action="append",
        metavar="TOKENS",
        help="comma-separated tokens that mark a missing value, or none; a blank is always missing "
        "(default: NA, N/A, NaN, null, ?, unknown and similar)",
    ),
    "--where": dict(
        action="append", help="keep only the rows that satisfy this expression; may be repeated"
    ),
    "--seed": dict(
        type=int,
        metavar="N",
        default=0,
        help="random seed of the initial weights, the order of the examples and the crops",
    ),
    "--out": dict(default="runs", help="root of the run directories"),
    "--cache": dict(help="cache directory (default: $TADET_CACHE, ~/.cache/tadet)"),
    "--device": dict(default="auto", help="compute device: cpu, cuda, cuda:N or mps"),
    "--model": dict(default=Pretrained.defaults["model"], help=Pretrained.rules["model"]["help"]),
    "--image-size": dict(
        type=int,
        metavar="N",
        default=Pretrained.defaults["image_size"],
        help=Pretrained.rules["image_size"]["help"],
    ),
}


def add_shared_arguments(parser: ArgumentContainer, *flags: str) -> None:
    """Add `flags`, which are keys of `SHARED_ARGUMENTS`, to a parser or an argument group.

    If the parser suppresses defaults, a flag's default appears only in its help.
    """
    for flag in flags:
        options = dict(SHARED_ARGUMENTS[flag])
        options["help"] += describe_defaults({"": options.get("default")})
        if parser.argument_default == argparse.SUPPRESS:
            options.pop("default", None)
        aliases = ["--split-by"] if flag == "--person" else []
        parser.add_argument(flag, *aliases, **options)


def describe_defaults(defaults: Mapping[str, Any]) -> str:
    """Return " (default: 1; b, c: 2)", for the `defaults` of the presets or methods a, b and c."""
    first, *others = dict.fromkeys(defaults.values())
    if first in (None, ()):
        return ""
    parts = [f"default: {first}"]
    for other in others:
        names = [name for name, value in defaults.items() if value == other]
        parts.append(f"{', '.join(names)}: {other}")
    return f" ({'; '.join(parts)})"


def parse_boolean(text: str) -> bool:
    """Convert the value of a boolean setting's flag."""
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "yes", "1")


def add_setting_argument(
    parser: ArgumentContainer, name: str, rules: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Add the flag of the setting `name` of a method or a network.

    Args:
        parser: A parser or an argument group.
        name: The setting's key in the class's `defaults`.
        rules: The setting's entry in the class's `rules`.
        defaults: The setting's default in each class that has it. The first gives its type.
    """
    default = next(iter(defaults.values()))
    value_type = rules.get("type", type(default))
    help_text = rules.get("help", "") + describe_defaults(defaults)
    converters: dict[type, Any] = {bool: parse_boolean, int: int, float: float}
    options: dict[str, Any] = {"action": "append"} if default == () else {}
    parser.add_argument(
        format_flag(name),
        type=converters.get(value_type, str),
        choices=rules.get("choices"),
        metavar=None if "choices" in rules else {int: "N", float: "X"}.get(value_type),
        help=help_text.strip().replace("%", "%%"),
        **options,
    )
