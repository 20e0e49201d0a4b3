"""A `Budget` from Python values and from flags."""

import pytest

from experiments import console
from experiments.commands import audit_options
from experiments.verdicts import Budget, validate_constraint_classes


def parse_budget(flags):
    parser = console.make_parser("")
    audit_options.add_constraint_flags(parser)
    audit_options.add_audit_constraint_flags(parser)
    return audit_options.parse_constraint_flags(parser.parse_args(flags.split()))


def test_flags_in_percent_become_fractions():
    budget = parse_budget("--max-eo=0.5% --min-ba=80 --max-ba-drop=1 --strict")
    assert budget == Budget(max_eo=0.005, min_ba=0.8, max_ba_drop=0.01, strict=True)


def test_rate_flags_in_percent_become_fractions():
    flags = "--at-least specificity=60 --at-least recall:a=b=85.5% --max-gap selection=5"
    at_least = {"specificity": 0.6, "recall:a=b": 0.855}
    assert parse_budget(flags) == Budget(at_least=at_least, max_gap={"selection": 0.05})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-recall=0.9", "--min-recall.* 90"),
        ("--min-group-recall=0.85", "--min-group-recall.* 85"),
        ("--min-ba=1", "--min-ba.* 100"),
        ("--max-eo=nan", "--max-eo.*0 to 100"),
        ("--max-eo-rise=-1", "--max-eo-rise.*0 to 100"),
        ("--strict", "--strict"),
        ("--at-least mcc=60", "specificity.*npv"),
        ("--at-least specificity=0.6", "specificity.* 60"),
        ("--at-least specificity", "RATE=X"),
        ("--at-least specificity=nan", "RATE=X"),
        ("--at-least specificity=160", "0 to 100"),
        ("--at-least recall=60 --at-least sensitivity=70", "recall.*twice"),
        ("--at-least calibration=5", "calibration"),
    ],
)
def test_invalid_flag_is_rejected(flags, message):
    with pytest.raises(ValueError, match=message):
        parse_budget(flags)


@pytest.mark.parametrize("value", [5, 1, -0.1, float("nan"), "0.05", True])
def test_value_that_is_not_a_fraction_is_rejected(value):
    with pytest.raises(ValueError, match="max_eo is a fraction"):
        Budget(max_eo=value)


def test_rate_without_a_class_needs_a_positive_class():
    budget = Budget(min_group_recall=0.5)
    validate_constraint_classes(budget, "pet", ["cat", "dog"], positive_index=1)
    with pytest.raises(ValueError, match="--task pet=VALUE"):
        validate_constraint_classes(budget, "pet", ["cat", "dog"], positive_index=None)
