"""`tadet.audit`, against the command and against fairlearn."""

import html
import subprocess
import sys

import numpy as np
import pytest
import torch
from audit_tables import format_csv
from support import ROOT

import tadet
from experiments.audit.api import audit as audit_columns

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, 900)
RACE = RNG.choice(["Asian", "Black", "White"], 900)
SEX = RNG.choice(["f", "m"], 900)
PERSON = RNG.integers(0, 400, 900)
SCORE = 1 / (1 + np.exp(1.5 - 3 * Y - RNG.normal(0, 1 + (RACE == "Black"))))
PREDICTION = (SCORE > 0.5).astype(int)
BEFORE = (SCORE > 0.6).astype(int)
CLASS_NAMES = np.array(["benign", "Malignant"])  # scikit-learn sorts these in the opposite order.


def compute_metrics(*columns, sensitive_features=RACE, **options):
    report = audit_columns(*columns, sensitive_features=sensitive_features, **options)
    return report.to_dict()["models"][-1]


def test_function_and_command_give_equal_results(run_audit):
    report = tadet.audit(
        Y,
        PREDICTION,
        sensitive_features={"race": RACE, "sex": SEX},
        score=SCORE,
        person=PERSON,
        before=BEFORE,
        max_eo=0.05,
        min_group_recall=0.7,
        max_ba_drop=0.02,
        strict=True,
    )
    first = format_csv("class,race,sex,person,pred", zip(Y, RACE, SEX, PERSON, BEFORE, strict=True))
    second = format_csv(
        "class,race,sex,score,pred", zip(Y, RACE, SEX, SCORE, PREDICTION, strict=True)
    )
    flags = "--task class --protected race --protected sex --strict"
    result = run_audit(f"{flags} --max-eo 5 --min-group-recall 70 --max-ba-drop 2", first, second)
    actual = report.to_dict()
    assert actual.keys() == result.record.keys()
    for actual_record, expected_record in (
        (actual, result.record),
        (actual["others"][0], result.record["others"][0]),
    ):
        for key in ("task", "groups", "people", "models", "evidence", "change", "budgets"):
            assert actual_record[key] == expected_record[key]
    assert actual["verdict"] == result.record["verdict"]
    assert (report.met, bool(report), result.status) == (False, False, 3)
    tables = str(report).split("\n\n")[2:-1]  # The last block names the inputs.
    assert "\n\n".join(tables) in result.output


@pytest.mark.parametrize("groups", [RACE, SEX], ids=["three", "two"])
def test_metrics_match_fairlearn(groups):
    fairlearn = pytest.importorskip("fairlearn.metrics")
    actual = compute_metrics(Y, PREDICTION, sensitive_features=groups)
    columns = dict(y_true=Y, y_pred=PREDICTION, sensitive_features=groups)
    expected = {
        "equalized_odds": fairlearn.equalized_odds_difference(**columns, agg="mean"),
        "equalized_odds_max": fairlearn.equalized_odds_difference(**columns),
        "equal_opportunity_difference": fairlearn.equal_opportunity_difference(**columns),
        "demographic_parity_difference": fairlearn.demographic_parity_difference(**columns),
        "demographic_parity_ratio": fairlearn.demographic_parity_ratio(**columns),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    frame = audit_columns(Y, PREDICTION, sensitive_features=groups).to_frame()
    peer = fairlearn.MetricFrame(metrics=fairlearn.true_positive_rate, **columns)
    recall = frame[frame["class"] == "yes"].set_index("group").recall
    assert recall.to_dict() == pytest.approx(peer.by_group.to_dict() | {"Overall": peer.overall})


CONVERTERS = {
    "list": lambda column: column.tolist(),
    "tuple of scalars": tuple,
    "booleans": lambda column: column == 1,
    "floats": lambda column: column.astype(np.float32),
    "signs": lambda column: 2 * column - 1,
    "one column": lambda column: column[:, None],
    "tensor": lambda column: torch.tensor(column, dtype=torch.bfloat16, requires_grad=True),
    "list of tensors": lambda column: list(torch.tensor(column)),
}


@pytest.mark.parametrize("container", CONVERTERS)
def test_every_column_container_gives_equal_metrics(container):
    convert = CONVERTERS[container]
    male = (SEX == "m").astype(int)
    expected = [[np.mean(PREDICTION[(y == Y) & (male == a)] == y) for a in (0, 1)] for y in (0, 1)]
    assert (
        compute_metrics(convert(Y), convert(PREDICTION), sensitive_features=convert(male))["recall"]
        == expected
    )


def make_frame_with_missing_values(library):
    table = pytest.importorskip(library)
    columns = {
        "dx": [None, *CLASS_NAMES[Y[1:]].tolist()],
        "skin tone": ["Asian", None, *RACE[2:].tolist()],
        "male": [True, True, None, *(SEX[3:] == "m").tolist()],
        "guess": [*CLASS_NAMES[PREDICTION[:-1]].tolist(), None],
    }
    if library == "pandas":
        return table.DataFrame(columns).astype({"skin tone": "category", "male": "boolean"})
    return table.DataFrame(columns).cast({"skin tone": table.Categorical})


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames_keep_names_and_count_missing_values(library):
    df = make_frame_with_missing_values(library)
    features = df[["skin tone", "male"]]
    report = audit_columns(df["dx"], df["guess"], sensitive_features=features).to_dict()
    assert (report["task"], report["classes"]) == ("dx", ["benign", "Malignant"])
    assert (report["protected"], report["groups"]) == ("skin tone", ["Asian", "Black", "White"])
    assert (report["others"][0]["protected"], report["others"][0]["groups"]) == (
        "male",
        ["no", "yes"],
    )
    assert set(report["left_out"].values()) == set(report["others"][0]["left_out"].values()) == {1}
    complete_rows = slice(2, -1)
    expected = compute_metrics(
        Y[complete_rows], PREDICTION[complete_rows], sensitive_features=RACE[complete_rows]
    )
    assert report["models"][0]["recall"] == expected["recall"]


def test_pandas_columns_with_different_indexes_are_rejected():
    df = make_frame_with_missing_values("pandas")
    flipped = df[::-1]
    for name, value in (
        ("score", flipped.male),
        ("person", flipped.male),
        ("before", flipped.guess),
    ):
        with pytest.raises(ValueError, match=f"indexes of y_pred and {name} differ"):
            compute_metrics(df.dx, df.guess, **{name: value})
    with pytest.raises(ValueError, match="sensitive_features and sensitive_features differ"):
        compute_metrics(Y, PREDICTION, sensitive_features={"one": df.male, "other": flipped.male})
    assert compute_metrics(
        flipped.dx, flipped.guess, sensitive_features=flipped.male
    ) == compute_metrics(df.dx, df.guess, sensitive_features=df.male)


def test_pos_label_selects_the_class_of_score_and_recall():
    expected = compute_metrics(Y, PREDICTION, score=SCORE)
    assert min(expected["auc"]) > 0.8
    for prediction in (CLASS_NAMES[PREDICTION], PREDICTION == 1):
        assert (
            compute_metrics(CLASS_NAMES[Y], prediction, score=SCORE, pos_label="Malignant")
            == expected
        )
    flipped = compute_metrics(Y, PREDICTION, score=1 - SCORE, pos_label=0)
    assert flipped["recall"] == expected["recall"][::-1]
    assert flipped["auc"] == pytest.approx(expected["auc"])


def test_score_matrix_is_read_by_name_or_in_sorted_order():
    expected = pytest.approx(compute_metrics(Y, PREDICTION, score=SCORE)["auc"])
    matrix = np.stack([1 - SCORE, SCORE], axis=1)
    assert compute_metrics(Y, PREDICTION, score=matrix)["auc"] == expected
    assert (
        compute_metrics(CLASS_NAMES[Y], CLASS_NAMES[PREDICTION], score=matrix[:, ::-1])["auc"]
        == expected
    )
    named = {"benign": 1 - SCORE, "Malignant": SCORE}
    assert compute_metrics(CLASS_NAMES[Y], CLASS_NAMES[PREDICTION], score=named)["auc"] == expected
    assert (
        compute_metrics(CLASS_NAMES[Y], CLASS_NAMES[PREDICTION], score=matrix)["auc"] == [None] * 3
    )
    three_classes = np.array([0, 1, 2] * 300)
    assert (
        compute_metrics(three_classes, three_classes, score=np.eye(3)[three_classes] * 0.7 + 0.1)[
            "auc"
        ]
        == [1] * 3
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(y_pred=SCORE), "score > threshold"),
        (dict(y_pred=CLASS_NAMES[PREDICTION]), "y_pred contains"),
        (dict(y_pred=np.eye(2)[PREDICTION]), "y_pred has 2 columns"),
        (dict(y_pred=PREDICTION[1:]), "y_pred has 899 values, but y_true has 900"),
        (dict(y_pred=[]), "y_pred is empty"),
        (dict(y_pred=iter(PREDICTION)), "y_pred must be a list"),
        (dict(sensitive_features="race"), "sensitive_features must be a list"),
        (dict(sensitive_features=PERSON), "pandas.cut"),
        (dict(sensitive_features=["f"] * 900), "always 'f'"),
        (dict(score=RACE), "score must contain"),
        (dict(max_eo=5), "5% is 0.05"),
        (dict(max_eo_rise=0.01), "before"),
        (dict(y_true=CLASS_NAMES[Y], y_pred=CLASS_NAMES[PREDICTION], min_recall=0.5), "pos_label"),
        (dict(y_true=CLASS_NAMES[Y], y_pred=CLASS_NAMES[PREDICTION], score=SCORE), "pos_label"),
        (dict(pos_label="Malignant"), "never 'Malignant'"),
    ],
)
def test_error_names_the_invalid_argument(changes, message):
    with pytest.raises(ValueError, match=message):
        audit_columns(**dict(y_true=Y, y_pred=PREDICTION, sensitive_features=RACE) | changes)


def test_notebook_iframe_escapes_names_and_omits_people():
    groups = np.where(SEX == "f", '"><script>', "m")
    report = audit_columns(
        Y, PREDICTION, sensitive_features=groups, person=[f"MRN{p}" for p in PERSON]
    )
    iframe = report._repr_html_()
    assert iframe.count("<") == 2
    assert html.unescape(iframe.split('srcdoc="')[1].split('"')[0]) == report.to_html()
    assert "<script>" not in report.to_html() and "MRN" not in report.to_html() + str(
        report.to_dict()
    )
    assert report.met is None and str(report).startswith("Verdict: ")


def test_function_imports_neither_torch_nor_pandas():
    code = """import sys
from experiments.audit.api import audit
result = audit([0, 1, 0, 1], [0, 1, 1, 1], sensitive_features=["u", "u", "v", "v"])
str(result), result.to_dict(), result._repr_html_()
print(*sys.modules)"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    assert {"numpy", "torch", "pandas"} & set(result.stdout.decode().split()) == {"numpy"}
