"""The ROC, calibration and confusion plots have scikit-learn's values, in every format."""

import io
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import calibration
from sklearn import metrics as sklearn_metrics

import tadet
from experiments.commands import audit as audit_command
from experiments.output_files import RATE_PLOT
from experiments.stats.curves import ROC_STEP_COUNT, compute_calibration_curve, compute_roc_curve

GROUP_NAMES = ["_$x^2$", "b", "rare"]
RNG = np.random.default_rng(0)
GROUPS = RNG.choice(GROUP_NAMES, 1000, p=[0.49, 0.49, 0.02])
SCORES = RNG.random(1000)
Y = (RNG.random(1000) < SCORES) * 1
WEIGHTS = RNG.uniform(0.2, 3, 1000)
MASKS = [np.full(1000, True), *(name == GROUPS for name in GROUP_NAMES)]  # Overall is first.


@pytest.fixture(scope="module")
def audit():
    options = dict(sample_weight=WEIGHTS, reference="b", at_most={"fpr": 0.5})
    return tadet.audit(Y, score=SCORES, threshold=0.4, sensitive_features=GROUPS, **options)


def list_curves(axes):
    """Return each group's line and markers, in fractions."""
    points = [line.get_xydata() / 100 for line in axes.lines[1:]]
    return list(zip(points[::2], points[1::2], strict=True))


def list_titles(figure):
    return [axes.get_title("left").replace("\n", " ") for axes in figure.axes]


@pytest.mark.parametrize(("row_count", "decimals"), [(30, 1), (50_000, 1), (50_000, 9)])
def test_roc_curve_is_a_bounded_subset_of_scikit_learns(row_count, decimals):
    rng = np.random.default_rng(row_count)
    scores = rng.random(row_count).round(decimals)
    y = rng.random(row_count) < scores
    weights = rng.integers(4, size=row_count)  # Integers, so that both sums are exact.
    points = compute_roc_curve(y, scores, weights)
    expected = sklearn_metrics.roc_curve(y, scores, sample_weight=weights, drop_intermediate=False)
    assert set(map(tuple, points)) <= set(zip(*expected[:2], strict=True))
    assert len(points) <= 2 * ROC_STEP_COUNT + 1
    area = sklearn_metrics.roc_auc_score(y, scores, sample_weight=weights)
    assert sklearn_metrics.auc(*points.T) == pytest.approx(area, abs=2e-4)


def test_calibration_curve_equals_scikit_learns_on_repeated_rows():
    weights = np.tile([1, 3], 500)
    scores = np.sort(SCORES)
    repeated = (Y.repeat(weights), scores.repeat(weights))
    observed, predicted = calibration.calibration_curve(*repeated, n_bins=10, strategy="quantile")
    points = compute_calibration_curve(Y == 1, scores, weights, 10)
    assert points == pytest.approx(np.transpose([predicted, observed]))


@pytest.mark.parametrize("weights", [[], [0.0, 0.0], [np.nan, np.nan]])
def test_rows_without_weight_have_no_curve(weights):
    arrays = (np.arange(len(weights)) == 0, np.full(len(weights), 0.5), np.array(weights))
    assert compute_roc_curve(*arrays).size == compute_calibration_curve(*arrays, 10).size == 0


def test_roc_plot_has_weighted_curves_operating_points_and_areas(audit):
    (axes,) = audit.plot("roc").axes
    labels = [text.get_text().split() for text in axes.get_legend().get_texts()]
    assert [name for _, name in labels] == ["Overall", *GROUP_NAMES]
    assert [value.endswith("*") for value, _ in labels] == [False, False, False, True]
    for (line, (marker,)), (value, _), mask in zip(list_curves(axes), labels, MASKS, strict=True):
        area = sklearn_metrics.roc_auc_score(Y[mask], SCORES[mask], sample_weight=WEIGHTS[mask])
        assert sklearn_metrics.auc(*line.T) == pytest.approx(area, abs=1e-3)
        assert value.rstrip("*") == f"{100 * area:.1f}"
        expected = sklearn_metrics.confusion_matrix(
            Y[mask], SCORES[mask] > 0.4, sample_weight=WEIGHTS[mask], normalize="true"
        )
        assert marker == pytest.approx(expected[:, 1])


def test_small_group_has_one_calibration_bin(audit):
    (axes,) = audit.plot("calibration").axes
    lines = [line for line, _ in list_curves(axes)]
    assert [len(line) for line in lines] == [10, 10, 10, 1]
    expected = np.average([SCORES, Y], axis=1, weights=WEIGHTS * MASKS[-1])
    assert lines[-1][0] == pytest.approx(expected)


def test_confusion_plot_has_weighted_percentages_and_row_counts(audit):
    for axes, mask in zip(audit.plot("confusion").axes, MASKS, strict=True):
        arrays = (Y[mask], SCORES[mask] > 0.4)
        counts = sklearn_metrics.confusion_matrix(*arrays).ravel()
        rates = sklearn_metrics.confusion_matrix(
            *arrays, sample_weight=WEIGHTS[mask], normalize="true"
        )
        expected = [f"{100 * r:.1f}\n({n})" for r, n in zip(rates.ravel(), counts, strict=True)]
        assert [text.get_text() for text in axes.texts] == expected
    assert [label.get_text() for label in axes.get_yticklabels()] == ["no*", "yes*"]


def test_forest_has_overall_row_upper_limit_and_differences(audit):
    figure = audit.plot("forest")
    panels = dict(zip(list_titles(figure), figure.axes, strict=True))
    rates = [np.average(SCORES > 0.4, weights=WEIGHTS * (1 - Y) * mask) for mask in MASKS]
    overall, first, reference, last = 100 * np.array(rates)
    for title, expected in [
        ("FPR", [first, reference, last, overall]),
        ("Difference in FPR", [first - reference, last - reference]),
    ]:
        markers = [line for line in panels[title].lines if line.get_marker() != "None"]
        assert [marker.get_xdata()[0] for marker in markers] == pytest.approx(expected)
    assert "at most 50" in [text.get_text() for text in panels["FPR"].texts]


def test_each_class_has_a_curve_and_hidden_classes_share_a_column(monkeypatch):
    monkeypatch.setattr("experiments.stats.model_evaluation.MAX_DISPLAYED_CLASSES", 2)
    scores = np.random.default_rng(1).dirichlet([1, 1, 1], 1000)
    y = (scores + np.random.default_rng(2).random((1000, 3))).argmax(axis=1)
    result = tadet.audit(y, score=scores, sensitive_features=GROUPS == "b")
    figure = result.plot("roc")
    classes = [int(title.split(",")[0][-1]) for title in list_titles(figure)]
    for k, axes in zip(classes, figure.axes, strict=True):
        area = sklearn_metrics.roc_auc_score(y == k, scores[:, k])
        assert sklearn_metrics.auc(*list_curves(axes)[0][0].T) == pytest.approx(area, abs=1e-3)
    expected = sklearn_metrics.confusion_matrix(y, scores.argmax(axis=1), normalize="true")
    columns = [*classes, 3 - sum(classes)]
    matrix = result.plot("confusion").axes[0].images[0].get_array()
    assert np.asarray(matrix) == pytest.approx(expected[np.ix_(classes, columns)])


def test_each_task_is_in_the_plots_and_on_the_page():
    result = tadet.audit(
        {"edema": Y, "mass": 1 - Y},
        score={"edema": SCORES, "mass": 3 - 5 * SCORES},  # The second is no probability.
        threshold=0.5,
        sensitive_features={"site": GROUPS},
    )
    assert list_titles(result.plot("roc")) == ["edema, by site", "mass, by site"]
    assert list_titles(result.plot("calibration")) == ["edema, by site"]
    page = result.to_html()
    assert "<h3>“mass” by “site”</h3>" in page
    assert [page.count(f'data-tadet-plot="{kind}"') for kind in ("roc", "calibration")] == [2, 1]


def test_figure_saves_and_displays_without_pyplot(audit):
    figure = audit.plot("roc")
    figure.axes[0].set_title("A new title", loc="left")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    assert b"A new title" in buffer.getvalue()
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("suffix", "magic"), [("svg", b"<svg"), ("png", b"\x89PNG"), ("PDF", b"%PDF")]
)
def test_file_is_deterministic_and_replaces_only_an_earlier_plot(audit, tmp_path, suffix, magic):
    path = tmp_path / f"plot.{suffix}"
    audit.write_figure(path, "roc")
    content = path.read_bytes()
    audit.write_figure(path, "roc")
    assert path.read_bytes() == content and content.startswith(magic)
    if suffix == "svg":
        assert GROUP_NAMES[0] in "".join(ElementTree.parse(path).getroot().itertext())
    audit.plot("roc").savefig(path)  # The user may have edited this one.
    with pytest.raises(ValueError, match="would overwrite"):
        audit.write_figure(path, "roc")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_paper_that_includes_a_plot_is_not_an_earlier_plot(audit, tmp_path):
    audit.write_figure(tmp_path / "roc.pdf", "roc")
    preamble = r"\pdfminorversion=4\documentclass{article}\usepackage{graphicx}"
    document = preamble + r"\begin{document}\includegraphics{roc}\end{document}"
    command = ["pdflatex", "-halt-on-error", "-jobname=paper", document]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert not RATE_PLOT.matches(tmp_path / "paper.pdf")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plot roc --figure out.pdf", "--score"),
        ("--plot calibration --figure out.pdf --score margin", "probabilities"),
        ("--plot roc", "--figure"),
    ],
)
def test_impossible_plot_is_an_error_and_writes_nothing(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{y},{a},{int(s > 0.5)},{9 * s - 4}" for y, a, s in zip(Y, GROUPS, SCORES, strict=True)
    ]
    Path("in.csv").write_text("\n".join(["y,a,prediction,margin", *rows]))
    assert audit_command.main(["in.csv", "--table=t.csv", "--json=j.json", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_unknown_kind_is_an_error(audit):
    with pytest.raises(ValueError, match="kind='pie'"):
        audit.plot("pie")
