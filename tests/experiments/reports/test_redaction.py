"""A report names no person and no file."""

import pytest

from experiments.reports.redaction import redact_command, redact_warning


@pytest.mark.parametrize("flag", ["--where ", "--where="])
def test_command_omits_values_of_identifier_columns(flag):
    filters = ["MRN=7001,7002", "patient_id=P9", "file=ann.jpg", "site=north"]
    command = " ".join(["tadet", *(flag + expression for expression in filters)])
    redacted = redact_command(command.split(), filters, identifier_columns=["mrn"])
    assert redacted == f"tadet {flag}MRN=... {flag}patient_id=... {flag}file=... {flag}site=north"


@pytest.mark.parametrize(
    ("warning", "expected"),
    [
        (
            "8 values of id, such as Doe, J. (MRN-7), are in more than one split, which flatters.",
            "8 values of id are in more than one split, which flatters.",
        ),
        (
            "2 images have a copy, such as MRN-7 a.png and MRN-8.png. Remove the copies.",
            "2 images have a copy. Remove the copies.",
        ),
        (
            "MRN-7 matches a/MRN-7.png. The first is used.",
            "A name matches several files. The first is used.",
        ),
        ("3 people are odd, such as MRN-7.", "3 people are odd."),
    ],
)
def test_warning_omits_examples(warning, expected):
    assert redact_warning(warning) == expected
